//! Small tools that any layer may use.

mod progress;
mod rng;
mod size;
mod spelling;

pub use progress::Progress;
pub use rng::Rng;
pub use size::{GIB, Size};
pub use spelling::nearest;
