//! Stream-ordered allocation from each device's default pool. The pool grows in chunks and never fragments.

use vramscope_sim_machine::abi::{Code, INVALID_VALUE, Out, Status};

use crate::linear::{Kind, allocate_here, is_on_device};
use crate::state::{Driver, driver, handle_of};

const CHUNK: usize = 32 << 20;

// `CUmemPool_attribute`. The three before these are `int` switches for reuse across streams.
const RELEASE_THRESHOLD: i32 = 4;
const RESERVED: i32 = 5;
const RESERVED_HIGH: i32 = 6;
const USED: i32 = 7;
const USED_HIGH: i32 = 8;

#[derive(Default)]
pub struct Pool {
    release_threshold: usize,
    reserved: usize,
    reserved_high: usize,
    used: usize,
    used_high: usize,
}

impl Pool {
    pub fn put_back(&mut self, size: usize) {
        self.used -= size;
    }
}

impl Driver {
    pub fn take_from_pool(&mut self, ordinal: usize, size: usize) -> Status {
        let pool = &self.devices[ordinal].pool;
        let growth = (pool.used + size).next_multiple_of(CHUNK).saturating_sub(pool.reserved);
        if growth > 0 {
            self.insist(ordinal, growth)?;
        }
        let pool = &mut self.devices[ordinal].pool;
        pool.reserved += growth;
        pool.used += size;
        pool.reserved_high = pool.reserved_high.max(pool.reserved);
        pool.used_high = pool.used_high.max(pool.used);
        Ok(())
    }

    fn trim(&mut self, ordinal: usize, keep: usize) {
        let pool = &mut self.devices[ordinal].pool;
        let surplus = pool.reserved - keep.clamp(pool.used, pool.reserved).next_multiple_of(CHUNK);
        pool.reserved -= surplus;
        self.refund(ordinal, surplus);
    }

    fn pool_ordinal(&self, pool: usize) -> Result<usize, Code> {
        self.ordinal_of(pool).ok_or(INVALID_VALUE)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) -> Status {
    pool.give(handle_of(driver()?.ordinal(device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetMemPool(pool: Out<usize>, device: i32) -> Status {
    cuDeviceGetDefaultMemPool(pool, device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<usize>, size: usize, _stream: usize) -> Status {
    allocate_here(address, size, Kind::Pooled)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync_ptsz(address: Out<usize>, size: usize, stream: usize) -> Status {
    cuMemAllocAsync(address, size, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocFromPoolAsync(
    address: Out<usize>,
    size: usize,
    pool: usize,
    _stream: usize,
) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.pool_ordinal(pool)?;
    address.give(driver.allocate(ordinal, size, Kind::Pooled)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(base: usize, _stream: usize) -> Status {
    driver()?.free(base, is_on_device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync_ptsz(base: usize, stream: usize) -> Status {
    cuMemFreeAsync(base, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolTrimTo(pool: usize, keep: usize) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.pool_ordinal(pool)?;
    driver.trim(ordinal, keep);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAttribute(pool: usize, attribute: i32, value: *mut usize) -> Status {
    let driver = driver()?;
    let pool = &driver.devices[driver.pool_ordinal(pool)?].pool;
    let figure = match attribute {
        RELEASE_THRESHOLD => pool.release_threshold,
        RESERVED => pool.reserved,
        RESERVED_HIGH => pool.reserved_high,
        USED => pool.used,
        USED_HIGH => pool.used_high,
        _ => return Err(INVALID_VALUE),
    };
    // SAFETY: for these attributes the caller passes a `cuuint64_t`.
    unsafe { value.write(figure) };
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute(pool: usize, attribute: i32, value: *const usize) -> Status {
    let mut driver = driver()?;
    let ordinal = driver.pool_ordinal(pool)?;
    let pool = &mut driver.devices[ordinal].pool;
    match attribute {
        1..RELEASE_THRESHOLD => {}
        // SAFETY: for this attribute the caller passes a `cuuint64_t`.
        RELEASE_THRESHOLD => pool.release_threshold = unsafe { value.read() },
        RESERVED_HIGH => pool.reserved_high = pool.reserved,
        USED_HIGH => pool.used_high = pool.used,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

/// There is no work to wait for, but this is when a pool gives back what exceeds its threshold.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    let mut driver = driver()?;
    let ordinal = driver.current()?;
    let keep = driver.devices[ordinal].pool.release_threshold;
    driver.trim(ordinal, keep);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(_stream: usize) -> Status {
    cuCtxSynchronize()
}
