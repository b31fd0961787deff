//! Ctrl-C and SIGTERM end the process at once, unless a command has work to save or finish.

use super::note;
#[cfg(unix)]
use signal_hook::consts::SIGTERM;
use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

type Action = Box<dyn FnOnce() + Send>;

static INSTEAD: Mutex<Option<Action>> = Mutex::new(None);
static ASKED: AtomicBool = AtomicBool::new(false);

/// SIGHUP is left alone, so that `nohup` works.
pub fn listen() {
    // Without its handler a signal still ends the process, so failing to set one is no error.
    let _ = ctrlc::set_handler(interrupted);
    // Only the first SIGTERM counts, since `timeout` and its like send two.
    #[cfg(unix)]
    if let Ok(mut signals) = signal_hook::iterator::Signals::new([SIGTERM]) {
        std::thread::spawn(move || signals.forever().next().map(|_| interrupted()));
    }
}

fn interrupted() {
    match replace(None) {
        Some(action) => action(),
        None => exit(),
    }
}

fn replace(action: Option<Action>) -> Option<Action> {
    std::mem::replace(&mut INSTEAD.lock().unwrap_or_else(PoisonError::into_inner), action)
}

/// The next interrupt only runs `action`.
pub fn instead(action: impl FnOnce() + Send + 'static) {
    replace(Some(Box::new(action)));
}

/// From now on, the first interrupt only sets this flag.
pub fn defer() -> &'static AtomicBool {
    instead(|| {
        ASKED.store(true, Relaxed);
        note("saving after this step; press Ctrl-C again to leave without that save");
    });
    &ASKED
}

/// From now on, every Ctrl-C only sets this flag.
///
/// SIGTERM kills the process outright, since a shell resets the terminal after that and not after an exit.
pub fn ignore() -> &'static AtomicBool {
    fn again() {
        instead(again);
        ASKED.store(true, Relaxed);
    }
    instead(again);
    #[cfg(unix)]
    let _ = signal_hook::flag::register_conditional_default(SIGTERM, std::sync::Arc::new(AtomicBool::new(true)));
    &ASKED
}

pub fn exit() -> ! {
    let _paused = shadelm::gpu::Tuning::pause();
    let _abandoned = shadelm::checkpoint::abandon_writes();
    std::process::exit(130)
}
