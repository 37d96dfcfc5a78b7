//! Lets clients and a node's background work be written as `async fn`s on the simulation's clock.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use headrace_proto::{Error, NodeId, Partition, Result};

use super::{
    faults::Weather,
    machine::Machine,
    world::{Event, World, ms},
};

/// What a task does. A node's tasks end with the process of that run.
pub enum Job {
    Write { bucket: usize },
    Read,
    Copy { machine: usize, run: u64, partition: Partition, since: u64 },
    HandOver { machine: usize, run: u64 },
}

/// A task's handle to the world. It waits for one thing at a time, and never while it has the world borrowed.
#[derive(Clone)]
pub struct Task {
    world: Rc<RefCell<World>>,
    id: u64,
}

pub struct Tasks {
    world: Rc<RefCell<World>>,
    running: BTreeMap<u64, Pin<Box<dyn Future<Output = ()>>>>,
}

impl Tasks {
    pub fn new(world: World) -> Self {
        Self { world: Rc::new(world.into()), running: BTreeMap::new() }
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn run_until(&mut self, end: Duration) {
        loop {
            let Some(event) = self.world().next_event(end) else { return };
            match event {
                Event::Spawn(job) => {
                    let id = self.world().history.moment();
                    self.running.insert(id, Box::pin(Task { world: self.world.clone(), id }.run(job)));
                    self.resume(id);
                }
                Event::Wake(id) => self.resume(id),
                event => self.world().handle_event(event),
            }
        }
    }

    fn resume(&mut self, id: u64) {
        let task = self.running.get_mut(&id).expect("a task ends only while it runs");
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            self.running.remove(&id);
        }
    }
}

impl Task {
    async fn run(self, job: Job) {
        match job {
            Job::Write { bucket } => self.keep_writing(bucket).await,
            Job::Read => self.keep_reading().await,
            Job::Copy { machine, run, partition, since } => _ = self.copy(machine, run, partition, since).await,
            Job::HandOver { machine, run } => _ = self.keep_handing_over(machine, run).await,
        }
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub async fn sleep(&self, longest: Duration) {
        let delay = self.world().up_to(longest);
        self.world().schedule(delay, Event::Wake(self.id));
        let mut is_due = false;
        poll_fn(|_| if std::mem::replace(&mut is_due, true) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// One request to a node, from another or from a client. It is refused if that node cannot be reached.
    pub async fn ask<T>(
        &self,
        from: Option<usize>,
        node: NodeId,
        serve: impl FnOnce(&mut World, usize) -> Result<T>,
    ) -> Result<T> {
        // Now and then a whole move fits between two requests of one call.
        let is_late = self.world().rng.u8(..100) < 2;
        self.sleep(if is_late { ms(1500) } else { ms(4) }).await;
        let (mut world, to) = (self.world(), Machine::index_of(node));
        let (machine, now) = (&world.machines[to], world.now);
        let is_up = machine.process.is_some() && machine.paused_until <= now;
        let is_cut =
            from.is_some_and(|from| now < world.machines[from].muted_until[to] || now < machine.muted_until[from]);
        let is_lost = world.weather == Weather::Stormy && world.rng.u8(..100) < world.loss_percent;
        if !is_up || is_cut || is_lost {
            return Err(Error::unavailable("no answer"));
        }
        serve(&mut world, to)
    }
}
