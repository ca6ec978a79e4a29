//! What every transport must do. `suite!` stamps the tests out for one.

pub mod misuse;
pub mod results;

use gradmesh_comms::{Collective, ElementType, Span};
use half::bf16;

pub trait Memory: Clone + 'static {
    fn upload(bytes: Vec<u8>) -> Self;
    fn download(&self) -> Vec<u8>;
}

pub trait Transport {
    type Buffer: Memory;
    type Group: Collective<Self::Buffer>;

    /// Whether a mean is the sum divided, and not the sum of values that were each scaled.
    const DIVIDES_LAST: bool = true;
    /// Whether a maximum or a minimum with a NaN is NaN.
    const EXTREMES_KEEP_NAN: bool = true;
    /// Whether a send of any size can finish before its receive has been called.
    const BUFFERS_SENDS: bool = true;

    /// Whether the tests can run here. If not, it says so.
    fn is_available() -> bool {
        true
    }

    /// Runs `body` on each rank of a new job.
    fn run<T: Send>(ranks: usize, body: impl Fn(Self::Group) -> T + Sync) -> Vec<T>;
}

macro_rules! suite {
    ($name:ident, $transport:ty) => {
        mod $name {
            crate::conformance::suite!($transport, results:
                calls_in_flight_give_the_right_values
                large_calls_give_the_right_values
                sub_groups_give_the_right_values
                a_group_does_not_wait_for_another
                rounding_is_the_same_on_every_rank_and_every_time
                a_nan_on_any_rank_gives_nan
                integer_sums_wrap
                messages_of_any_length_are_exchanged
                a_barrier_waits_for_the_last_rank
                all_ranks_send_before_they_receive
                a_slow_sender_is_no_mismatch
            );
            crate::conformance::suite!($transport, misuse:
                different_calls_are_both_named
                a_receive_with_no_send_is_named
                invalid_arguments_are_errors
                a_call_refused_on_one_rank_is_not_replaced_by_its_next
            );
        }
    };
    ($transport:ty, $module:ident: $($test:ident)*) => {$(
        #[test]
        fn $test() {
            if <$transport as crate::conformance::Transport>::is_available() {
                crate::conformance::$module::$test::<$transport>();
            }
        }
    )*};
}
pub(crate) use suite;

/// Lies on both sides of every span, where no call may write.
const GUARD: f64 = 99.0;

pub fn span<B: Memory>(element: ElementType, values: impl IntoIterator<Item = f64>) -> Span<B> {
    let mut bytes = Vec::new();
    for value in [GUARD].into_iter().chain(values).chain([GUARD]) {
        match element {
            ElementType::F32 => bytes.extend((value as f32).to_ne_bytes()),
            ElementType::BF16 => bytes.extend(bf16::from_f64(value).to_ne_bytes()),
            _ => bytes.extend((value as u32).to_ne_bytes()),
        }
    }
    let len = bytes.len() / element.size() - 2;
    Span { buffer: B::upload(bytes), element, offset: 1, len }
}

pub fn read<B: Memory>(span: &Span<B>) -> Vec<f64> {
    let decode = |bytes: &[u8]| match span.element {
        ElementType::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
        ElementType::BF16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).into(),
        _ => u32::from_ne_bytes(bytes.try_into().unwrap()).into(),
    };
    let values: Vec<f64> = span.buffer.download().chunks(span.element.size()).map(decode).collect();
    assert_eq!([values[0], values[span.len + 1]], [GUARD; 2], "a call wrote outside its span");
    values[1..=span.len].to_vec()
}
