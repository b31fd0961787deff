//! The failures of a GPU that callers tell apart.

use bytesize::ByteSize;
use std::fmt;

/// The device has failed, and takes no more work.
#[derive(Debug)]
pub(crate) struct DeviceError(pub String);

/// The device has refused an allocation, and is otherwise well.
#[derive(Debug)]
pub(crate) struct OutOfMemory {
    pub device: String,
    pub bytes: u64,
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} has no room for {} more; `Options::weights = q8` or a smaller `Options::context` needs less",
            self.device,
            ByteSize(self.bytes)
        )
    }
}

impl std::error::Error for DeviceError {}
impl std::error::Error for OutOfMemory {}
