//! Moves this process's wall clock, by standing in for the C library's `clock_gettime`.
//!
//! The linker prefers this definition for all Rust code in the binary. Only a
//! [peer](super::peer) sets a skew; everywhere else calls pass straight through.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicIsize, Ordering};

const CLOCK_REALTIME: c_int = 0;
const RTLD_NEXT: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

static SKEW: AtomicIsize = AtomicIsize::new(0);

#[repr(C)]
struct Timespec {
    seconds: isize,
    nanos: c_long,
}

type ClockGettime = unsafe extern "C" fn(c_int, *mut Timespec) -> c_int;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> Option<ClockGettime>;
}

pub(super) fn set_skew(seconds: isize) {
    SKEW.store(seconds, Ordering::Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int {
    // SAFETY: the next symbol of this name is the C library's, which has this signature.
    static REAL: LazyLock<ClockGettime> =
        LazyLock::new(|| unsafe { dlsym(RTLD_NEXT, c"clock_gettime".as_ptr()) }.unwrap());
    // SAFETY: the caller gives a valid `timespec`, as the C function requires.
    unsafe {
        let status = REAL(clock, time);
        if status == 0 && clock == CLOCK_REALTIME {
            (*time).seconds += SKEW.load(Ordering::Relaxed);
        }
        status
    }
}
