//! Ctrl-C, SIGTERM and SIGHUP end the process at once, unless a command has work to save or finish.

use super::console::note;
#[cfg(unix)]
use crate::tensor::MappedFiles;
#[cfg(unix)]
use signal_hook::consts::{SIGBUS, SIGHUP, SIGTERM};
use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

type Action = Box<dyn FnOnce() + Send>;

static INSTEAD: Mutex<Option<Action>> = Mutex::new(None);
static ASKED: AtomicBool = AtomicBool::new(false);

pub fn listen() {
    // Without its handler a signal still ends the process, so failing to set one is no error.
    let _ = ctrlc::set_handler(interrupted);
    #[cfg(unix)]
    {
        // Only the first signal counts, since `timeout` and a closing terminal each send two.
        on_first(terminations(), interrupted);
        report_bus_errors();
    }
}

#[cfg(unix)]
fn on_first(signals: Vec<i32>, action: fn()) -> bool {
    let signals = signal_hook::iterator::Signals::new(signals);
    signals.map(|mut signals| std::thread::spawn(move || signals.forever().next().map(|_| action()))).is_ok()
}

/// SIGTERM, and SIGHUP unless it is ignored, as under `nohup`.
#[cfg(unix)]
#[expect(unsafe_code)]
fn terminations() -> Vec<i32> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    if is_ignored { vec![SIGTERM] } else { vec![SIGTERM, SIGHUP] }
}

/// A thread that reads a mapped file past its new end gets SIGBUS. It then waits while another names the file and exits.
#[cfg(unix)]
#[expect(unsafe_code)]
fn report_bus_errors() {
    // SAFETY: this only restores the default. Rust's own handler would be called first, and would undo ours.
    unsafe { libc::signal(SIGBUS, libc::SIG_DFL) };
    let is_watched = on_first(vec![SIGBUS], || {
        match MappedFiles::all().check() {
            Err(error) => note(format_args!("error: {error}")),
            Ok(()) => {
                note("error: a mapped file can no longer be read (SIGBUS); check the disk that holds the model and the data")
            }
        }
        exit_with(1)
    });
    let wait = || loop {
        // SAFETY: `pause` has no preconditions.
        unsafe { libc::pause() };
    };
    if is_watched {
        // SAFETY: `pause` may be called in a signal handler.
        let _ = unsafe { signal_hook::low_level::register(SIGBUS, wait) };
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
/// The other signals kill the process outright, since a shell resets the terminal after that and not after an exit.
pub fn ignore() -> &'static AtomicBool {
    fn again() {
        instead(again);
        ASKED.store(true, Relaxed);
    }
    instead(again);
    #[cfg(unix)]
    for signal in terminations() {
        let _ = signal_hook::flag::register_conditional_default(signal, std::sync::Arc::new(AtomicBool::new(true)));
    }
    &ASKED
}

pub fn exit() -> ! {
    exit_with(130)
}

fn exit_with(status: i32) -> ! {
    let _paused = crate::gpu::Tuning::pause();
    let _abandoned = crate::format::temp_path::abandon_writes();
    std::process::exit(status)
}
