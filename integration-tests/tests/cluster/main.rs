//! Several nodes and a real etcd, over TCP.

mod availability;
mod etcd;
mod membership;
mod refusals;
mod stock;
