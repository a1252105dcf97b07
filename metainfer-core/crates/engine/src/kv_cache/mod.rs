//! KV cache bookkeeping, without tensors: paged blocks with prefix caching, and recurrent states.
//! A block is what the options and statistics call a page, so the block size is `page_size`.

pub(crate) mod block_manager;
pub(crate) mod recurrent_states;
