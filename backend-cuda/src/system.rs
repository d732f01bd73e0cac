//! The driver, its cards and their contexts.
//!
//! The driver itself applies `CUDA_VISIBLE_DEVICES`, and numbers the cards that are left from 0.

use std::ffi::{CStr, c_char, c_int};
use std::{env, ptr};

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult};
use plimsoll_backend_api::{DeviceInfo, DeviceKind, Error, ErrorKind, Result};
use plimsoll_gpu_common::{Handle, RESERVE, all_hidden_by};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The oldest driver that has every call that is made. cudarc panics on one that is missing.
const OLDEST_DRIVER: (u32, u32) = (12, 0);

/// Makes a call of the driver, and names it in an error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: `Card::all` has found a driver with this call. Each use passes pointers to its own live
        // variables, and handles that this driver made and that have not been released.
        $crate::system::check(stringify!($name), unsafe { cudarc::driver::sys::$name($($argument),*) })
    };
}
pub(crate) use call;

pub(crate) fn check(call: &str, code: CUresult) -> Result<()> {
    use CUresult::*;
    let kind = match code {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OUT_OF_MEMORY,
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => ErrorKind::UNAVAILABLE,
        _ => ErrorKind::DEVICE,
    };
    let advice = match code {
        CUDA_ERROR_STUB_LIBRARY => "; that libcuda is the toolkit's stub, so install NVIDIA's driver",
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "; the driver's library and its kernel module differ, so reboot",
        CUDA_ERROR_DEVICE_UNAVAILABLE => "; another process has the card to itself",
        _ => "",
    };
    Err(Error::new(kind, format!("{call} failed with {code:?}{advice}")).with_native(code as i64))
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::UNAVAILABLE, message)
}

/// Returns the version of CUDA that the driver supports.
fn start() -> Result<(u32, u32)> {
    all_hidden_by(&[VISIBLE])?;
    // SAFETY: it loads NVIDIA's library, by the system's own search.
    if !unsafe { sys::is_culib_present() } {
        return Err(unavailable("there is no libcuda: install NVIDIA's driver, version 525 or later"));
    }
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    if (major, minor) < OLDEST_DRIVER {
        return Err(Error::unsupported(format!(
            "the driver is for CUDA {major}.{minor}: install version 525 or later"
        )));
    }
    call!(cuInit(0)).map_err(|error| match env::var_os(VISIBLE) {
        _ if error.native() != CUresult::CUDA_ERROR_NO_DEVICE as i64 => error,
        Some(list) => unavailable(format!("the driver finds no card among {VISIBLE}={}", list.display())),
        None => unavailable("the driver finds no card"),
    })?;
    Ok((major, minor))
}

fn text_of(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
}

pub(crate) struct Card {
    pub(crate) device: CUdevice,
    pub(crate) name: String,
    pub(crate) uuid: String,
    /// Such as 90 for sm_90.
    pub(crate) architecture: u32,
    pub(crate) driver: (u32, u32),
}

impl Card {
    pub(crate) fn all() -> Result<Vec<Self>> {
        let (driver, mut count) = (start()?, 0);
        call!(cuDeviceGetCount(&mut count))?;
        (0..count).map(|ordinal| Self::read(ordinal, driver)).collect()
    }

    pub(crate) fn numbered(ordinal: u32) -> Result<Self> {
        Self::all()?
            .into_iter()
            .nth(ordinal as usize)
            .ok_or_else(|| unavailable(format!("there is no CUDA{ordinal}")))
    }

    fn read(ordinal: c_int, driver: (u32, u32)) -> Result<Self> {
        let (mut device, mut uuid) = (0, sys::CUuuid { bytes: [0; 16] });
        call!(cuDeviceGet(&mut device, ordinal))?;
        // Under MIG the second version gives the instance's, and the first that of the whole card.
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        let name = text_of(|text, len| call!(cuDeviceGetName(text, len, device)))?;
        let mut text = String::from(if name.contains("MIG") { "MIG" } else { "GPU" });
        for (index, byte) in uuid.bytes.iter().enumerate() {
            text += &format!("{}{byte:02x}", if [0, 4, 6, 8, 10].contains(&index) { "-" } else { "" });
        }
        let card = Self { device, name, uuid: text, architecture: 0, driver };
        let major = card.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(Self {
            architecture: 10 * major + card.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ..card
        })
    }

    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, self.device)).map(|()| value as u32)
    }

    /// Free memory can be asked only of a context, so what that takes is already off it.
    pub(crate) fn describe(&self) -> Result<DeviceInfo> {
        let integrated = self.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let kind = if integrated { DeviceKind::INTEGRATED } else { DeviceKind::DISCRETE };
        let (mut info, mut total) = (DeviceInfo::new("", &self.name, kind, ""), 0);
        call!(cuDeviceTotalMem_v2(&mut total, self.device))?;
        info.free = match Context::retain(self).and_then(|context| context.free_memory()) {
            // With no room for a context, or in another process's sole use, it is full and not broken.
            Err(error) if error.kind() == ErrorKind::OUT_OF_MEMORY => 0,
            Err(error) if error.native() == CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE as i64 => 0,
            free => free?,
        };
        (info.total, info.reserve, info.uuid) = (total as u64, RESERVE, self.uuid.clone());
        // The instances of one card share its address, and are not the same device.
        if !self.uuid.starts_with("MIG") {
            info.pci =
                text_of(|text, len| call!(cuDeviceGetPCIBusId(text, len, self.device))).unwrap_or_default();
        }
        let [kilohertz, bits] =
            [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH]
                .map(|attribute| u64::from(self.attribute(attribute).unwrap_or(0)));
        // Data moves on both edges of the clock. An integrated card's clock means something else.
        info.bandwidth = if integrated { 0 } else { 2 * 1000 * kilohertz * bits / 8 };
        Ok(info)
    }
}

/// A share in a card's primary context, which the driver destroys with the last one.
pub(crate) struct Context {
    pub(crate) device: CUdevice,
    pub(crate) handle: Handle,
}

impl Context {
    pub(crate) fn retain(card: &Card) -> Result<Self> {
        let mut context: CUcontext = ptr::null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, card.device))?;
        Ok(Self { device: card.device, handle: Handle::of(context) })
    }

    /// Runs `calls` with this as the thread's context, and then puts back whichever was.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        call!(cuCtxPushCurrent_v2(self.handle.pointer()))?;
        let (result, mut popped) = (calls(), ptr::null_mut());
        let left = call!(cuCtxPopCurrent_v2(&mut popped));
        result.and_then(|value| left.map(|()| value))
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.enter(|| call!(cuMemGetInfo_v2(&mut free, &mut total))).map(|()| free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}
