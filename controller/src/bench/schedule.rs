//! When the calls of a benchmark start.

use std::{
    io,
    time::{Duration, Instant},
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::Mutex};

pub struct Schedule {
    started: Instant,
    duration: Duration,
    pace: Option<Mutex<Pace>>,
}

struct Pace {
    calls_per_s: u32,
    calls: u64,
    /// A timerfd, which reads like a pipe. Tokio's own timers round up to milliseconds, which would count as latency.
    timer: pipe::Receiver,
}

impl Schedule {
    /// Without a rate, a call is due as soon as a lane is free.
    pub fn start(duration: Duration, calls_per_s: Option<u32>) -> io::Result<Self> {
        let pace = |calls_per_s| {
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
            io::Result::Ok(Mutex::new(Pace {
                calls_per_s,
                calls: 0,
                timer: pipe::Receiver::from_owned_fd_unchecked(timer)?,
            }))
        };
        Ok(Self { pace: calls_per_s.map(pace).transpose()?, started: Instant::now(), duration })
    }

    pub fn is_over(&self) -> bool {
        self.started.elapsed() >= self.duration
    }

    /// Waits until the next call is due, and tells when that was. `None` if the run ends first.
    pub async fn next(&self) -> io::Result<Option<Instant>> {
        let Some(pace) = &self.pace else { return Ok(Some(Instant::now())) };
        let mut pace = pace.lock().await;
        let due = Duration::from_secs(pace.calls) / pace.calls_per_s;
        pace.calls += 1;
        if let Some(wait) = due.min(self.duration).checked_sub(self.started.elapsed()).filter(|wait| !wait.is_zero()) {
            let once =
                Itimerspec { it_interval: Timespec::default(), it_value: wait.try_into().map_err(io::Error::other)? };
            timerfd_settime(&pace.timer, TimerfdTimerFlags::empty(), &once)?;
            pace.timer.read_u64().await?;
        }
        Ok((due < self.duration).then(|| self.started + due))
    }
}
