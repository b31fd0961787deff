//! Turns requests into steps and choices into text. It sees a `Backend`, never a device.

mod coins;
mod engine;
mod pages;
mod request;
mod scheduler;
mod stops;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Feed, Generating, Prediction};
pub use request::{Failure, Finish, Output, Request};
pub use scheduler::{RequestId, Usage};
