//! The functions that libpmix calls, on a thread of its own. Each turns its arguments into an event.

use std::{
    ffi::{CStr, c_char, c_int},
    slice,
};

use anyhow::Result;
use bytes::Bytes;
use itertools::Itertools;

use super::{
    RUNNING, Running,
    abi::{DONE, Info, LAST_RANK, Module, NOT_SUPPORTED, OnData, OnDone, Opaque, Proc, SUCCESS, Status},
};
use crate::mpi::{fence::Party, server::Event};

pub type Fetched = Box<dyn FnOnce(Status, Bytes) + Send>;

pub static MODULE: Module =
    Module { connected, finalized, abort, fence, fetch, before_control: [0; _], control, after_control: [0; _] };

fn send(event: Event) {
    if let Some(running) = RUNNING.get() {
        running.events.send(event);
    }
}

/// The library passes a null pointer for no items.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller has the library's word for the count.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Hands the library bytes, which are kept until it has copied them.
fn answer_with(on_data: OnData, context: Opaque) -> Fetched {
    unsafe extern "C" fn free(bytes: Opaque) {
        // SAFETY: this is the box made below, and the library returns it once.
        drop(unsafe { Box::<Bytes>::from_raw(bytes.cast()) });
    }
    let context = context.expose_provenance();
    Box::new(move |status, bytes| {
        let (first, count) = (if bytes.is_empty() { std::ptr::null() } else { bytes.as_ptr() }, bytes.len());
        let context = std::ptr::with_exposed_provenance_mut(context);
        // SAFETY: any thread may make this call, once.
        unsafe { on_data(status, first, count, context, free, Box::into_raw(Box::new(bytes)).cast()) }
    })
}

extern "C" fn connected(rank: &Proc, _: Opaque, _: OnDone, _: Opaque) -> Status {
    send(Event::Joined(rank.rank));
    DONE
}

extern "C" fn finalized(rank: &Proc, _: Opaque, _: OnDone, _: Opaque) -> Status {
    send(Event::Left(rank.rank));
    DONE
}

unsafe extern "C" fn abort(
    rank: &Proc,
    _: Opaque,
    code: c_int,
    message: *const c_char,
    _: *const Proc,
    _: usize,
    _: OnDone,
    _: Opaque,
) -> Status {
    // SAFETY: it is a string, if there is one.
    let message = if message.is_null() { c"" } else { unsafe { CStr::from_ptr(message) } };
    RUNNING.get().iter().for_each(|running| running.events.abort(rank.rank, code, &message.to_string_lossy()));
    DONE
}

unsafe extern "C" fn fence(
    ranks: *const Proc,
    rank_count: usize,
    _: *const Info,
    _: usize,
    bytes: *const u8,
    byte_count: usize,
    on_data: OnData,
    context: Opaque,
) -> Status {
    // SAFETY: both arrays last until the callback.
    let (ranks, bytes) = unsafe { (items(ranks, rank_count), items(bytes, byte_count)) };
    let ranks = ranks.iter().map(|one| one.rank).sorted().dedup().collect_vec();
    let party = if ranks.last().is_none_or(|last| *last > LAST_RANK) { Party::Pmix } else { Party::PmixRanks(ranks) };
    let answer = answer_with(on_data, context);
    send(Event::Enter(party, bytes.into(), Box::new(|all| answer(SUCCESS, all))));
    SUCCESS
}

extern "C" fn fetch(rank: &Proc, _: *const Info, _: usize, on_data: OnData, context: Opaque) -> Status {
    send(Event::Fetch(rank.rank, answer_with(on_data, context)));
    SUCCESS
}

/// The library removes the files that ranks leave behind only for a host that has this function.
extern "C" fn control(_: &Proc, _: *const Proc, _: usize, _: *const Info, _: usize, _: Opaque, _: Opaque) -> Status {
    NOT_SUPPORTED
}

pub fn ask(running: &Running, rank: u32, fetched: Fetched) -> Result<()> {
    unsafe extern "C" fn answered(status: Status, bytes: *const u8, count: usize, fetched: Opaque) {
        // SAFETY: this is the box made below, and the bytes last until this returns.
        unsafe { Box::<Fetched>::from_raw(fetched.cast())(status, Bytes::copy_from_slice(items(bytes, count))) }
    }
    let (rank, fetched) = (Proc::new(&running.namespace, rank), Box::into_raw(Box::new(fetched)));
    // SAFETY: the library copies the rank, and calls back once.
    running.library.check("look up a rank", unsafe { (running.library.fetch)(&rank, answered, fetched.cast()) })
}
