//! Loaded kernels.

use std::ffi::CString;
use std::ptr::null_mut;
use std::rc::Rc;

use super::Context;
use super::driver::{call, raw};
use crate::error::Result;

pub struct Module {
    context: Rc<Context>,
    handle: raw::CUmodule,
}

impl Module {
    /// # Safety
    /// `fatbin` must be a whole fatbin, as the driver takes its length from its header.
    pub unsafe fn load(context: &Rc<Context>, fatbin: &'static [u8]) -> Result<Rc<Self>> {
        let mut handle = null_mut();
        // SAFETY: the caller's promise; the driver writes one handle to a live local.
        unsafe { call!(context.enter()?, cuModuleLoadData(&mut handle, fatbin.as_ptr().cast())) }?;
        Ok(Rc::new(Self { context: Rc::clone(context), handle }))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: no function of the module is left, and `destroy` has waited out all work.
        self.context.destroy(|driver| unsafe { call!(driver, cuModuleUnload(self.handle)) });
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

#[derive(Clone)]
pub struct Function {
    module: Rc<Module>,
    pub(super) handle: raw::CUfunction,
}

impl Function {
    pub fn new(module: &Rc<Module>, name: &str) -> Result<Self> {
        let (name, mut handle) = (CString::new(name).expect("a kernel's name"), null_mut());
        // SAFETY: the module is loaded, the name is a C string, and `handle` is a live local.
        unsafe {
            call!(
                module.context.enter()?,
                cuModuleGetFunction(&mut handle, module.handle, name.as_ptr())
            )
        }?;
        Ok(Self { module: Rc::clone(module), handle })
    }

    fn get(&self, attribute: u32) -> Result<usize> {
        let (driver, mut value) = (self.module.context.enter()?, 0);
        // SAFETY: our module keeps the handle valid; the driver writes one integer to a live local.
        unsafe { call!(driver, cuFuncGetAttribute(&mut value, attribute as i32, self.handle)) }?;
        Ok(value as usize)
    }

    fn set(&self, attribute: u32, value: usize) -> Result<()> {
        let driver = self.module.context.enter()?;
        // SAFETY: our module keeps the handle valid.
        unsafe { call!(driver, cuFuncSetAttribute(self.handle, attribute as i32, value as i32)) }
    }

    /// The architecture that the code was written for, such as 80. The card may be newer.
    pub fn architecture(&self) -> Result<usize> {
        self.get(raw::CU_FUNC_ATTRIBUTE_PTX_VERSION)
    }

    pub fn static_shared_bytes(&self) -> Result<usize> {
        self.get(raw::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
    }

    pub fn allow_shared_bytes(&self, bytes: usize) -> Result<()> {
        self.set(raw::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }

    /// Asks for as much as possible of the L1 cache to serve as shared memory.
    pub fn prefer_shared_memory(&self) -> Result<()> {
        self.set(raw::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    }
}
