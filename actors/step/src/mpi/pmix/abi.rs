//! As much of the PMIx Standard's C interface as a server needs. Its layout is the same from libpmix 4 on.

use std::{
    any::Any,
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
};

use anyhow::{Context, Result, anyhow, ensure};

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const NOT_FOUND: Status = -46;
pub const NOT_SUPPORTED: Status = -47;
/// Done already, so the callback will not be called.
pub const DONE: Status = -157;
/// Higher numbers stand for groups of ranks.
pub const LAST_RANK: u32 = u32::MAX - 50;
const OLDEST_VERSION: u32 = 4;

#[repr(C)]
pub struct Proc {
    namespace: [u8; 256],
    pub rank: u32,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|place| text.as_bytes().get(place).copied().filter(|_| place < N - 1).unwrap_or(0))
}

impl Proc {
    pub fn new(namespace: &str, rank: u32) -> Self {
        Self { namespace: padded(namespace), rank }
    }

    pub fn namespace(&self) -> *const c_char {
        self.namespace.as_ptr().cast()
    }
}

#[repr(C)]
union Data {
    flag: bool,
    short: u16,
    long: u32,
    pointer: *const c_void,
    /// The size of the largest of the kinds that are not used here.
    room: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Array {
    kind: u16,
    length: usize,
    items: *const Info,
}

pub enum Item {
    Flag(bool),
    Short(u16),
    Long(u32),
    Rank(u32),
    Text(String),
    List(Infos),
}

/// An array of `pmix_info_t`, with all that it points to. The library copies what it keeps.
#[derive(Default)]
pub struct Infos {
    pub items: Vec<Info>,
    kept: Vec<Box<dyn Any>>,
}

impl Infos {
    pub fn of<'a>(items: impl IntoIterator<Item = (&'a str, Item)>) -> Self {
        let mut all = Self::default();
        for (key, item) in items {
            let mut data = Data { room: [0; 3] };
            let kind = match item {
                Item::Flag(flag) => (1, data.flag = flag),
                Item::Short(number) => (13, data.short = number),
                Item::Long(number) => (14, data.long = number),
                Item::Rank(rank) => (40, data.long = rank),
                Item::Text(text) => {
                    (3, data.pointer = all.keep(CString::new(text).unwrap_or_default()).as_ptr().cast())
                }
                Item::List(list) => {
                    let items = &all.keep(list).items;
                    let array = Array { kind: 24, length: items.len(), items: items.as_ptr() };
                    (39, data.pointer = ptr::from_ref(all.keep(array)).cast())
                }
            };
            all.items.push(Info { key: padded(key), flags: 0, value: Value { kind: kind.0, data } });
        }
        all
    }

    fn keep<T: Any>(&mut self, value: T) -> &T {
        self.kept.push_mut(Box::new(value)).downcast_ref().expect("it has just been boxed")
    }
}

pub type Opaque = *mut c_void;
pub type OnDone = Option<unsafe extern "C" fn(Status, Opaque)>;
pub type OnCopied = unsafe extern "C" fn(Opaque);
pub type OnData = unsafe extern "C" fn(Status, *const u8, usize, Opaque, OnCopied, Opaque);
pub type OnFetched = unsafe extern "C" fn(Status, *const u8, usize, Opaque);

/// What the library asks of its host. It refuses its clients whatever is null here.
#[repr(C)]
pub struct Module {
    pub connected: unsafe extern "C" fn(&Proc, Opaque, OnDone, Opaque) -> Status,
    pub finalized: unsafe extern "C" fn(&Proc, Opaque, OnDone, Opaque) -> Status,
    pub abort: unsafe extern "C" fn(&Proc, Opaque, c_int, *const c_char, *const Proc, usize, OnDone, Opaque) -> Status,
    pub fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize, *const u8, usize, OnData, Opaque) -> Status,
    pub fetch: unsafe extern "C" fn(&Proc, *const Info, usize, OnData, Opaque) -> Status,
    pub before_control: [usize; 14],
    pub control: unsafe extern "C" fn(&Proc, *const Proc, usize, *const Info, usize, Opaque, Opaque) -> Status,
    /// With room for what later versions add.
    pub after_control: [usize; 64],
}

pub struct Library {
    pub version: String,
    pub init: unsafe extern "C" fn(&'static Module, *const Info, usize) -> Status,
    pub finalize: unsafe extern "C" fn() -> Status,
    pub register_namespace: unsafe extern "C" fn(*const c_char, c_int, *const Info, usize, OnDone, Opaque) -> Status,
    pub deregister_namespace: unsafe extern "C" fn(*const c_char, OnDone, Opaque),
    pub register_client: unsafe extern "C" fn(&Proc, u32, u32, Opaque, OnDone, Opaque) -> Status,
    pub setup_fork: unsafe extern "C" fn(&Proc, &mut *const *const c_char) -> Status,
    pub fetch: unsafe extern "C" fn(&Proc, OnFetched, Opaque) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Library {
    /// It stays loaded.
    pub fn load() -> Result<Self> {
        use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
        // SAFETY: these are the Standard's signatures. The library's plugins need its symbols to be global.
        unsafe {
            let library = Library::open(Some("libpmix.so.2"), RTLD_LAZY | RTLD_GLOBAL)
                .map_err(|cause| anyhow!("this node cannot load libpmix: {cause}"))?;
            let library = std::mem::ManuallyDrop::new(library);
            let banner = library.get::<unsafe extern "C" fn() -> *const c_char>(b"PMIx_Get_version")?();
            let banner = CStr::from_ptr(banner).to_string_lossy();
            let mut versions = banner.split(' ').filter_map(|word| Some((word.split_once('.')?.0.parse().ok()?, word)));
            let (major, version): (u32, _) = versions.next().context("libpmix does not say its version")?;
            ensure!(
                major >= OLDEST_VERSION,
                "this node has libpmix {version}, and {OLDEST_VERSION} or later is needed"
            );
            Ok(Self {
                version: version.into(),
                init: *library.get(b"PMIx_server_init")?,
                finalize: *library.get(b"PMIx_server_finalize")?,
                register_namespace: *library.get(b"PMIx_server_register_nspace")?,
                deregister_namespace: *library.get(b"PMIx_server_deregister_nspace")?,
                register_client: *library.get(b"PMIx_server_register_client")?,
                setup_fork: *library.get(b"PMIx_server_setup_fork")?,
                fetch: *library.get(b"PMIx_server_dmodex_request")?,
                describe: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    pub fn check(&self, doing: &str, status: Status) -> Result<()> {
        // SAFETY: it returns a static string for any number.
        let cause = || unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        ensure!([SUCCESS, DONE].contains(&status), "libpmix cannot {doing}: {}", cause());
        Ok(())
    }
}
