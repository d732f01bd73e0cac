//! One stream on a card, through NVIDIA's driver API.

use std::ffi::{CString, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUresult, CUstream};
use plimsoll_backend_api::{Error, ErrorKind, Result};
use plimsoll_gpu_common::kernels::Module;
use plimsoll_gpu_common::kernels::records::THREADS;
use plimsoll_gpu_common::{Driver, Handle, Launch, Pinned, Traits};

use crate::images::Images;
use crate::system::{Card, Context, call};

/// The first driver that keeps the overlap of kernels in a captured graph.
const OVERLAPPING_DRIVER: (u32, u32) = (12, 3);

/// The most shared memory that any launch asks for.
const SHARED_BYTES: u32 = 96 << 10;

/// What lasts as long as the stream.
enum Owned {
    Event(Handle),
    Module(Handle),
}

pub(crate) struct Stream {
    stream: Handle,
    images: Images,
    traits: Traits,
    owned: Mutex<Vec<Owned>>,
    context: Context,
}

/// Makes one call in the stream's context.
macro_rules! within {
    ($stream:ident.$name:ident($($argument:expr),*)) => {
        $stream.context.enter(|| call!($name($($argument),*)))
    };
}

impl Stream {
    pub(crate) fn open(card: &Card) -> Result<Self> {
        let (images, context) = (Images::for_card(card)?, Context::retain(card)?);
        // The kernel module's own version, which changes more often than CUDA's.
        let release = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        let traits = Traits {
            identity: format!(
                "{} {} {:?} {} {}",
                card.name,
                card.uuid,
                card.driver,
                release.trim(),
                images.identity()
            ),
            multiprocessors: card.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: card
                .attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                .min(SHARED_BYTES),
            captures: true,
            // Kernels that were compiled for an older card do not wait for their inputs.
            overlaps: images.architecture() >= 90 && card.driver >= OVERLAPPING_DRIVER,
            context: context.handle,
        };
        // A stream that ignores the default one, so that no other library's use of that breaks a capture.
        let mut stream = ptr::null_mut();
        context.enter(|| {
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })?;
        Ok(Self { stream: Handle::of(stream), images, traits, owned: Mutex::default(), context })
    }

    fn raw(&self) -> CUstream {
        self.stream.pointer()
    }

    fn keep(&self, owned: Owned) {
        self.owned.lock().unwrap_or_else(PoisonError::into_inner).push(owned);
    }
}

impl Driver for Stream {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn free_memory(&self) -> Result<u64> {
        self.context.free_memory()
    }

    fn alloc(&self, bytes: u64) -> Result<u64> {
        let mut address = 0;
        within!(self.cuMemAlloc_v2(&mut address, bytes as usize)).map(|()| address).map_err(|error| {
            Error::new(error.kind(), format!("{bytes} bytes cannot be allocated: {error}"))
                .with_native(error.native())
        })
    }

    fn free(&self, address: u64) {
        let _ = within!(self.cuMemFree_v2(address));
    }

    fn alloc_pinned(&self, bytes: usize) -> Result<Pinned> {
        let (mut host, mut device) = (ptr::null_mut(), 0);
        within!(self.cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        within!(self.cuMemHostGetDevicePointer_v2(&mut device, host, 0))?;
        let host = NonNull::new(host.cast())
            .ok_or_else(|| Error::new(ErrorKind::DEVICE, "pinned memory is null"))?;
        Ok(Pinned { host, device })
    }

    unsafe fn free_pinned(&self, memory: Pinned) {
        let _ = within!(self.cuMemFreeHost(memory.host.as_ptr().cast()));
    }

    unsafe fn upload(&self, to: u64, from: NonNull<[u8]>) -> Result<()> {
        within!(self.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.raw()))
    }

    unsafe fn download(&self, to: NonNull<[u8]>, from: u64) -> Result<()> {
        within!(self.cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), self.raw()))
    }

    fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        within!(self.cuMemcpyDtoDAsync_v2(to, from, bytes as usize, self.raw()))
    }

    fn reach(&self, peer: Handle) -> Result<bool> {
        use CUresult::*;
        let refusals =
            [CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, CUDA_ERROR_TOO_MANY_PEERS, CUDA_ERROR_INVALID_DEVICE];
        match (peer != self.context.handle).then(|| within!(self.cuCtxEnablePeerAccess(peer.pointer(), 0))) {
            Some(Err(error)) if refusals.iter().any(|&code| error.native() == code as i64) => Ok(false),
            Some(Err(error)) if error.native() != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as i64 => Err(error),
            _ => Ok(true),
        }
    }

    fn copy_from_peer(&self, to: u64, peer: Handle, from: u64, bytes: u64) -> Result<()> {
        let own = self.context.handle.pointer();
        within!(self.cuMemcpyPeerAsync(to, own, from, peer.pointer(), bytes as usize, self.raw()))
    }

    fn event(&self) -> Result<Handle> {
        let mut event = ptr::null_mut();
        within!(self.cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        self.keep(Owned::Event(Handle::of(event)));
        Ok(Handle::of(event))
    }

    fn record(&self, event: Handle) -> Result<()> {
        within!(self.cuEventRecord(event.pointer(), self.raw()))
    }

    fn follow(&self, event: Handle) -> Result<()> {
        within!(self.cuStreamWaitEvent(self.raw(), event.pointer(), 0))
    }

    fn wait_for(&self, event: Handle) -> Result<()> {
        within!(self.cuEventSynchronize(event.pointer()))
    }

    fn wait(&self) -> Result<()> {
        within!(self.cuStreamSynchronize(self.raw()))
    }

    fn load(&self, module: Module) -> Result<Vec<Handle>> {
        // The driver reads machine code in place as an ELF file, so it gets an aligned copy.
        let image = self.images.image(module)?;
        let mut aligned = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(&image);
        let mut loaded = ptr::null_mut();
        within!(self.cuModuleLoadData(&mut loaded, aligned.as_ptr().cast()))?;
        self.keep(Owned::Module(Handle::of(loaded)));
        // Asking for a function also ends its lazy loading, which must not happen in a capture or after the seal.
        let functions = module.kernels().into_iter().map(|kernel| {
            let (name, mut function) =
                (CString::new(kernel.name()).expect("a name has no zero"), ptr::null_mut());
            within!(self.cuModuleGetFunction(&mut function, loaded, name.as_ptr()))?;
            let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            within!(self.cuFuncSetAttribute(function, most, self.traits.shared_bytes as i32))?;
            Ok(Handle::of(function))
        });
        functions.collect()
    }

    fn launch(&self, function: Handle, launch: &Launch, overlap: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: THREADS,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: self.raw(),
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        // The driver copies the argument before it returns, in a capture too.
        let mut arguments = [launch.arguments.as_ptr().cast_mut().cast::<c_void>()];
        within!(self.cuLaunchKernelEx(&config, function.pointer(), arguments.as_mut_ptr(), ptr::null_mut()))
            .map_err(|error| {
                Error::new(error.kind(), format!("{:?}: {error}", launch.kernel)).with_native(error.native())
            })
    }

    // In this mode other threads may go on allocating, as when a server loads a second model.
    fn begin_capture(&self) -> Result<()> {
        within!(self.cuStreamBeginCapture_v2(
            self.raw(),
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ))
    }

    fn end_capture(&self) -> Result<Handle> {
        let (mut graph, mut ready) = (ptr::null_mut(), ptr::null_mut());
        within!(self.cuStreamEndCapture(self.raw(), &mut graph))?;
        let made = within!(self.cuGraphInstantiateWithFlags(&mut ready, graph, 0));
        within!(self.cuGraphDestroy(graph)).and(made).map(|()| Handle::of(ready))
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        within!(self.cuGraphLaunch(graph.pointer(), self.raw()))
    }

    fn free_graph(&self, graph: Handle) {
        let _ = within!(self.cuGraphExecDestroy(graph.pointer()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        for owned in std::mem::take(self.owned.get_mut().unwrap_or_else(PoisonError::into_inner)) {
            let _ = match owned {
                Owned::Event(event) => within!(self.cuEventDestroy_v2(event.pointer())),
                Owned::Module(module) => within!(self.cuModuleUnload(module.pointer())),
            };
        }
        let _ = within!(self.cuStreamDestroy_v2(self.raw()));
    }
}
