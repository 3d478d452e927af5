//! Sizes past which input is refused. `docs/commands.md` states them for users.

/// The largest NATS message. A submission with a script and an environment at their limits fits.
pub const MESSAGE_BYTES: usize = 8 << 20;
pub const SCRIPT_BYTES: usize = 4 << 20;
pub const ENVIRONMENT_BYTES: usize = 1 << 20;
/// A job's or step's description: its arguments, names, paths and node lists.
pub const DESCRIPTION_BYTES: usize = 1 << 20;
pub const CONFIG_BYTES: u64 = 16 << 20;
pub const INCLUDE_DEPTH: usize = 16;
pub const HOSTS: usize = 1 << 20;
pub const JOINED_HOSTS: usize = 16_384;
pub const HOST_NAME_BYTES: usize = 255;
pub const ARRAY_INDEX: u32 = 4_000_000;
pub const TASKS: u32 = 1 << 24;
pub const TASKS_PER_NODE: u32 = 4096;
pub const CHUNKS: usize = 4096;
pub const DEPENDENCIES: usize = 100_000;
/// The tasks of an array that waits with `aftercorr`, each of which needs a record of its own.
pub const CORRESPONDING_TASKS: usize = 10_000;
pub const NODE_CPUS: u32 = 1 << 16;
pub const NODE_DEVICES: usize = 1024;
/// Any one amount in a request. Times `TASKS`, it stays far inside 64 bits.
pub const AMOUNT: u64 = 1 << 36;
pub const TIME_LIMIT_SECONDS: u64 = 100 * 365 * 86_400;
/// Of one user, as is the next.
pub const TRIGGERS: usize = 1000;
pub const CRON_ENTRIES: usize = 1000;
pub const COMPONENTS: usize = 128;
/// In a list such as `--nodes=1,2,4`.
pub const NODE_COUNTS: usize = 1024;
pub const ASSOCIATIONS: usize = 1_000_000;
pub const RESERVATIONS: usize = 10_000;
