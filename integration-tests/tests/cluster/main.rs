//! Several nodes and a real etcd, over TCP.

mod availability;
mod etcd;
mod faults;
mod healing;
mod membership;
mod old_maps;
mod refusals;
mod releases;
mod reserves;
mod room;
mod site;
mod soak;
mod stock;
mod sweeping;

mod behaviour {
    use headrace_integration_tests::{Cluster, Etcd, Node, behaviour_suite};

    behaviour_suite!(Cluster::start_with(Etcd::start(), 2, vec![Node::spec().flag("--capacity", "1GiB"); 3]).into());
}
