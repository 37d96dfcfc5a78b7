//! The store on real files, through the real ring.

mod drives;
mod eviction;
mod faults;
mod heads;
mod model;
mod reads;
mod rig;
