//! Survives the SIGBUS that reading a mapped file raises once the file is truncated or its device fails.
//!
//! The handler replaces the affected mapping with zeros and records the fault, so that only that load fails.
//! Every other SIGBUS goes to the handler that was installed before.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};
use std::{iter, mem, ptr};

/// A node of an append-only list, which the handler can read without a lock. Nodes are reused and never freed.
#[derive(Debug, Default)]
struct Slot {
    is_taken: AtomicBool,
    /// The address of the mapping, or 0 while there is none.
    start: AtomicUsize,
    length: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Slot>>,
}

static FIRST_SLOT: OnceLock<Box<Slot>> = OnceLock::new();
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Protects one mapping until it is dropped.
#[derive(Debug)]
pub(crate) struct BusErrorGuard(&'static Slot);

impl BusErrorGuard {
    /// # Safety
    /// `mapping` must be a whole read-only file mapping that stays mapped until the guard is dropped.
    pub unsafe fn new(mapping: &[u8]) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install_handler);
        let mut slot: &'static Slot = FIRST_SLOT.get_or_init(Box::default);
        while slot.is_taken.swap(true, SeqCst) {
            slot = slot.next.get_or_init(Box::default);
        }
        slot.has_faulted.store(false, SeqCst);
        slot.length.store(mapping.len(), SeqCst);
        slot.start.store(mapping.as_ptr() as usize, SeqCst);
        Self(slot)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for BusErrorGuard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

fn install_handler() {
    let handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) = handle_signal;
    // SAFETY: a zeroed `sigaction` is valid, and the handler has the signature that SA_SIGINFO requires.
    unsafe {
        let (mut previous, mut action): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        let _ = PREVIOUS_ACTION.set(previous);
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

/// Returns whether `address` is in a guarded mapping, which now reads as zeros.
fn replace_mapping(address: usize) -> bool {
    iter::successors(FIRST_SLOT.get(), |slot| slot.next.get()).any(|slot| {
        let (start, length) = (slot.start.load(SeqCst), slot.length.load(SeqCst));
        // The second load rejects a length that belongs to the slot's next mapping.
        if start == 0 || address.wrapping_sub(start) >= length || slot.start.load(SeqCst) != start {
            return false;
        }
        slot.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the faulting thread borrows this mapping, so it is still mapped, and it stays readable.
        unsafe { libc::mmap(start as *mut c_void, length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    })
}

extern "C" fn handle_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    // A signal that a process sent has no address.
    if code > 0 && replace_mapping(address) {
        return;
    }
    let Some(previous) = PREVIOUS_ACTION.get() else { return };
    // SAFETY: `sa_flags` gives the signature of the previous handler. `sigaction` and `raise` are async-signal-safe.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                    signal, info, context,
                );
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
