//! Device memory that frees itself.

use std::sync::Arc;

use plimsoll_backend_api::Result;
use plimsoll_backend_api::plugin::Place;

use crate::Driver;

pub(crate) struct Buffer {
    driver: Arc<dyn Driver>,
    pub(crate) start: u64,
}

impl Buffer {
    pub(crate) fn new(driver: &Arc<dyn Driver>, bytes: u64) -> Result<Self> {
        Ok(Self { start: driver.alloc(bytes)?, driver: Arc::clone(driver) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.driver.free(self.start);
    }
}

pub(crate) fn address(place: &Place<'_, Buffer>) -> u64 {
    place.buffer.start + place.offset
}
