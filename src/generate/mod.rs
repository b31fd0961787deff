//! Turns requests into steps and choices into text. It sees a `Backend`, never a device.

mod answer;
mod coins;
mod drafts;
mod engine;
mod pages;
mod policy;
mod prefixes;
mod request;
mod scheduler;
mod schema;
mod sequence;
mod stops;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Feed, Generating, Prediction};
pub(crate) use policy::Policy;
pub use request::{Failure, Finish, Output, Request};
pub use scheduler::Usage;
pub(crate) use schema::{Guide, Schemas};
pub use sequence::RequestId;
