//! The `shadelm` command.

fn main() -> std::process::ExitCode {
    quiet_mesa();
    shadelm::cli::main()
}

/// With no desktop session, Mesa's layer that ranks GPUs by display prints errors. We rank them ourselves.
#[expect(unsafe_code)]
fn quiet_mesa() {
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}
