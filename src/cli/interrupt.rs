//! Ctrl-C ends the process at once, unless a command has work to save.

use super::note;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static DEFERRED: AtomicBool = AtomicBool::new(false);
static ASKED: AtomicBool = AtomicBool::new(false);

pub fn listen() {
    // Without the handler Ctrl-C still ends the process, so failing to set it is no error.
    let _ = ctrlc::set_handler(|| {
        if !DEFERRED.swap(false, Relaxed) {
            exit();
        }
        ASKED.store(true, Relaxed);
        note("saving after this step; press Ctrl-C again to leave without that save");
    });
}

/// From now on, the first Ctrl-C only sets this flag.
pub fn defer() -> &'static AtomicBool {
    DEFERRED.store(true, Relaxed);
    &ASKED
}

pub fn exit() -> ! {
    let _paused = shadelm::gpu::Tuning::pause();
    let _abandoned = shadelm::checkpoint::abandon_writes();
    std::process::exit(130)
}
