//! Device memory, and host memory that kernels can reach.

use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Context;
use super::driver::{call, raw};
use crate::error::{Error, Result};
use crate::util::Size;

/// An address as kernels see it. 0 is null.
pub type Address = u64;

pub struct DeviceBuf {
    context: Rc<Context>,
    address: Address,
    bytes: usize,
}

impl DeviceBuf {
    /// The contents are undefined.
    pub fn new(context: &Rc<Context>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the driver writes one address to a live local, and keeps no reference.
        unsafe { call!(context.enter()?, cuMemAlloc_v2(&mut address, bytes.max(1) as u64)) }?;
        Ok(Self { context: Rc::clone(context), address, bytes })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// The address of a range, which must be inside the buffer.
    pub fn at(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset + bytes <= self.bytes, "{bytes} bytes at {offset} of {}", self.bytes);
        self.address + offset as u64
    }
}

impl Drop for DeviceBuf {
    fn drop(&mut self) {
        // SAFETY: we alone own the address, and `destroy` has waited out all work.
        self.context.destroy(|driver| unsafe { call!(driver, cuMemFree_v2(self.address)) });
    }
}

static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);
static MOST_PINNED_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Keeps the whole process from pinning more than this.
pub fn limit_pinning(bytes: usize) {
    MOST_PINNED_BYTES.store(bytes, Relaxed);
}

/// So many bytes of what the process may pin.
struct Allowance(usize);

impl Allowance {
    fn take(bytes: usize) -> Result<Self> {
        let (total, allowance) = (PINNED_BYTES.fetch_add(bytes, Relaxed) + bytes, Self(bytes));
        if total > MOST_PINNED_BYTES.load(Relaxed) {
            let error = Error::new(format!("at least {} of RAM must be pinned", Size::from(total)));
            return Err(error.cure("raise --pin-gb, or lower --batch"));
        }
        Ok(allowance)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

fn device_address(context: &Context, pointer: *mut u8) -> Result<Address> {
    let mut address = 0;
    // SAFETY: the driver only looks `pointer` up, and writes one address to a live local.
    unsafe {
        call!(context.enter()?, cuMemHostGetDevicePointer_v2(&mut address, pointer.cast(), 0))
    }?;
    Ok(address)
}

/// Pinned host memory, zeroed, aligned to a page and mapped for kernels.
pub struct HostBuf {
    context: Rc<Context>,
    pointer: *mut u8,
    address: Address,
    bytes: usize,
    _allowance: Allowance,
}

impl HostBuf {
    pub fn new(context: &Rc<Context>, bytes: usize) -> Result<Self> {
        let flags = raw::CU_MEMHOSTALLOC_PORTABLE | raw::CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut pointer, bytes) = (null_mut(), bytes.max(1).next_multiple_of(16));
        let _allowance = Allowance::take(bytes)?;
        // SAFETY: the driver writes one pointer to a live local; `bytes` bytes there are ours.
        unsafe {
            call!(context.enter()?, cuMemHostAlloc(&mut pointer, bytes as u64, flags))?;
            pointer.cast::<u8>().write_bytes(0, bytes);
        }
        let mut buffer = Self {
            context: Rc::clone(context),
            pointer: pointer.cast(),
            address: 0,
            bytes,
            _allowance,
        };
        buffer.address = device_address(context, buffer.pointer)?;
        Ok(buffer)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn pointer(&self) -> *mut u8 {
        self.pointer
    }

    /// # Safety
    /// Any bits must be a valid `T`, and nothing may use the memory while the slice is in use,
    /// other than queued work that reads parts which the caller leaves alone.
    pub unsafe fn items<T>(&mut self) -> &mut [T] {
        // SAFETY: the memory is initialized and page-aligned; the rest is the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.pointer.cast(), self.bytes / size_of::<T>()) }
    }
}

impl Drop for HostBuf {
    fn drop(&mut self) {
        // SAFETY: we alone own the memory, and `destroy` has waited out all work.
        self.context.destroy(|driver| unsafe { call!(driver, cuMemFreeHost(self.pointer.cast())) });
    }
}

/// Pins and maps memory of our own.
pub struct Registration {
    context: Rc<Context>,
    pointer: *mut u8,
    address: Address,
    _allowance: Allowance,
}

impl Registration {
    /// # Safety
    /// The range must stay mapped until the registration is dropped.
    pub unsafe fn new(context: &Rc<Context>, pointer: *mut u8, bytes: usize) -> Result<Self> {
        let flags = raw::CU_MEMHOSTREGISTER_PORTABLE | raw::CU_MEMHOSTREGISTER_DEVICEMAP;
        let _allowance = Allowance::take(bytes)?;
        // SAFETY: the caller's promise.
        unsafe {
            call!(context.enter()?, cuMemHostRegister_v2(pointer.cast(), bytes as u64, flags))
        }?;
        let mut registration =
            Self { context: Rc::clone(context), pointer, address: 0, _allowance };
        registration.address = device_address(context, pointer)?;
        Ok(registration)
    }

    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: we registered this pointer, and `destroy` has waited out all work.
        self.context
            .destroy(|driver| unsafe { call!(driver, cuMemHostUnregister(self.pointer.cast())) });
    }
}
