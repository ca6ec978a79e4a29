//! Wrong calls give errors, and never a hang, a panic or wrong values.

use gradmesh_comms::ElementType::{F32, U32};
use gradmesh_comms::ReduceOp::{Max, Sum};
use gradmesh_comms::{Collective, Error, Result, Sharded, Span};

use super::{Memory, Transport, span};

fn floats<B: Memory>(len: usize) -> Span<B> {
    span(F32, vec![1.0; len])
}

fn sharded<B: Memory>(whole: usize, shard: usize, counts: &[usize]) -> Vec<Sharded<B>> {
    vec![Sharded { whole: floats(whole), shard: floats(shard), counts: counts.to_vec() }]
}

/// Every rank of three makes `call`, and must then be told all of `expected`, for good.
fn assert_mismatch<T: Transport>(expected: &[&str], call: impl Fn(&T::Group) -> Result<()> + Sync) {
    T::run(3, |world| {
        // A rank whose own part fitted hears of the mismatch in its next call.
        let error = call(&world).and_then(|()| world.barrier()).unwrap_err();
        let named = |text: &str| expected.iter().all(|part| text.contains(part));
        assert!(matches!(&error, Error::Mismatch(text) if named(text)), "{error}");
        assert_eq!(world.barrier().unwrap_err().to_string(), error.to_string());
    });
}

pub fn different_calls_are_both_named<T: Transport>() {
    let odd = |world: &T::Group| usize::from(world.rank() == 1);
    assert_mismatch::<T>(&["all_reduce(Sum)", "all_reduce(Max)"], |world| {
        world.all_reduce(vec![floats(4)], [Sum, Max][odd(world)])?.wait()
    });
    assert_mismatch::<T>(&["4 f32", "5 f32"], |world| {
        world.all_reduce(vec![floats(4 + odd(world))], Sum)?.wait()
    });
    assert_mismatch::<T>(&["1 f32", "1 u32"], |world| {
        world.all_reduce(vec![span([F32, U32][odd(world)], [1.0])], Sum)?.wait()
    });
    assert_mismatch::<T>(&["root 0", "root 1"], |world| {
        world.broadcast(vec![floats(4)], odd(world))?.wait()
    });
    assert_mismatch::<T>(&["all_gather", "divided differently"], |world| {
        let counts = [[1, 2, 3], [2, 1, 3]][odd(world)];
        world.all_gather(sharded(6, counts[world.rank()], &counts))?.wait()
    });
    assert_mismatch::<T>(&["barrier", "reduce_scatter(Sum)"], |world| match odd(world) {
        0 => world.reduce_scatter(sharded(3, 1, &[1; 3]), Sum)?.wait(),
        _ => world.barrier(),
    });
    assert_mismatch::<T>(&["split", "different lists"], |world| {
        world.split(&[vec![odd(world), 2], vec![1 - odd(world)]]).map(drop)
    });
    assert_mismatch::<T>(&["send(to 2) on 4 f32", "receive(from 0) on 5 f32"], |world| match world
        .rank()
    {
        0 => world.send(vec![floats(4)], 2)?.wait(),
        2 => world.receive(vec![floats(5)], 0)?.wait(),
        _ => Ok(()),
    });
}

pub fn a_receive_with_no_send_is_named<T: Transport>() {
    assert_mismatch::<T>(&["receive(from 1)", "barrier"], |world| match world.rank() {
        0 => world.receive(vec![floats(1)], 1)?.wait(),
        _ => Ok(()),
    });
    assert_mismatch::<T>(&["receive(from 0)", "receive(from 1)"], |world| match world.rank() {
        2 => Ok(()),
        rank => world.receive(vec![floats(1)], 1 - rank)?.wait(),
    });
}

pub fn invalid_arguments_are_errors<T: Transport>() {
    for size in [1, 2] {
        T::run(size, |world| {
            let (ones, everyone) = (vec![1; size], (0..size).collect::<Vec<_>>());
            let mut mixed = sharded(size, 1, &ones);
            mixed[0].shard.element = U32;
            let errors = [
                world.all_gather(sharded(size + 1, 1, &ones)).err(),
                world.all_gather(sharded(size, 2, &ones)).err(),
                world.all_gather(sharded(0, 0, &[])).err(),
                world.all_gather(mixed).err(),
                world.reduce_scatter(sharded(1, 1, &vec![usize::MAX; size]), Sum).err(),
                world.all_reduce(vec![Span { offset: usize::MAX, ..floats(1) }], Sum).err(),
                world.broadcast(vec![floats(1)], size).err(),
                world.send(vec![floats(1)], world.rank()).err(),
                world.receive(vec![floats(1)], size).err(),
                world.split(&[]).err(),
                world.split(&[everyone.clone(), vec![0]]).err(),
                world.split(&[everyone.clone(), vec![size]]).err(),
                world.split(&[everyone, vec![]]).err(),
            ];
            for (index, error) in errors.into_iter().enumerate() {
                assert!(matches!(error, Some(Error::InvalidCall(_))), "call {index}: {error:?}");
            }
            world.barrier().unwrap();
        });
    }
}

pub fn a_call_refused_on_one_rank_is_not_replaced_by_its_next<T: Transport>() {
    assert_mismatch::<T>(&["collective 1", "collective 2"], |world| {
        if world.rank() == 1 {
            assert!(world.broadcast(vec![floats(1)], 7).is_err());
        }
        world.broadcast(vec![floats(1)], 0)?.wait()
    });
}
