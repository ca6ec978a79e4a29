//! Checks that ranks were started alike and fare alike, before a difference can do harm.

use super::Axis;
use crate::error::ensure;
use crate::nn::{Buffer, Param, Storage};
use crate::{Error, Result};

/// The error of the first rank that has one, on every rank.
pub(crate) fn first_failure(axis: &Axis, local_error: Option<&Error>) -> Result<Option<Error>> {
    const KINDS: [fn(String) -> Error; 3] = [Error::Io, Error::Input, Error::Damaged];
    let report = local_error.map(|error| {
        let kind = match error.without_source() {
            Error::Damaged(_) => 2,
            other => u8::from(other.exit_status() == 2),
        };
        [&[kind], error.to_string().as_bytes()].concat()
    });
    let all = axis.group().exchange(&report.unwrap_or_default())?;
    let Some(rank) = all.iter().position(|report| !report.is_empty()) else { return Ok(None) };
    let message = String::from_utf8_lossy(&all[rank][1..]);
    let message = match rank {
        0 if axis.rank() == 0 => return Ok(local_error.cloned()),
        0 => message.into_owned(),
        _ => format!("on rank {}: {message}", axis.member(rank)),
    };
    Ok(Some(KINDS[usize::from(all[rank][0]) % KINDS.len()](message)))
}

/// Each rank's `lines`, or `None` if all ranks have the same. Only digests travel in that case.
fn differing(axis: &Axis, lines: &[String]) -> Result<Option<Vec<Vec<String>>>> {
    let text = lines.join("\0");
    let fnv = |digest: u64, byte: u8| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let digest = text.bytes().fold(0xcbf2_9ce4_8422_2325, fnv).to_le_bytes();
    if axis.group().exchange(&digest)?.iter().all(|other| *other == digest) {
        return Ok(None);
    }
    let parse =
        |text: &Vec<u8>| String::from_utf8_lossy(text).split('\0').map(Into::into).collect();
    Ok(Some(axis.group().exchange(text.as_bytes())?.iter().map(parse).collect()))
}

/// The first difference in `lines` among the ranks along `axis`, in words.
fn difference(axis: &Axis, lines: &[String]) -> Result<Option<String>> {
    let Some(all) = differing(axis, lines)? else { return Ok(None) };
    let rank = all.iter().position(|theirs| *theirs != all[0]).unwrap_or_default();
    let line = all[0].iter().zip(&all[rank]).take_while(|(a, b)| a == b).count();
    let [first, other] = [0, rank].map(|rank| {
        let held = all[rank].get(line).filter(|text| !text.is_empty());
        format!("rank {} has {}", axis.member(rank), held.map_or("nothing more", |text| text))
    });
    Ok(Some(format!("{first}, and {other}")))
}

/// Fails on every rank, naming the first difference, unless all have the same `lines`.
pub(crate) fn check_same(axis: &Axis, subject: &str, lines: &[String]) -> Result<()> {
    check_same_across(std::slice::from_ref(axis), subject, lines)
}

/// [`check_same`] over the whole grid that `axes` span.
pub(super) fn check_same_across(axes: &[Axis], subject: &str, lines: &[String]) -> Result<()> {
    let mut found = None;
    for axis in axes {
        // What was found along an earlier axis is news to the other ranks along this one.
        let heard = axis.group().exchange(found.as_ref().map_or(&[], String::as_bytes))?;
        found = match heard.iter().find(|message| !message.is_empty()) {
            Some(message) => Some(String::from_utf8_lossy(message).into_owned()),
            None => difference(axis, lines)?,
        };
    }
    let Some(found) = found else { return Ok(()) };
    Err(Error::Input(format!(
        "the ranks differ in their {subject}: {found}; start every rank with the same {subject}"
    )))
}

pub(super) fn check_same_model(
    axes: &[Axis],
    params: &[(String, Param)],
    buffers: &[(String, Buffer)],
) -> Result<()> {
    let describe = |(name, param): &(String, Param)| {
        let frozen = match param.storage() {
            Storage::Blocks(format) => &format!(", frozen as {format}"),
            Storage::F32 | Storage::BF16 if param.is_trainable() => "",
            Storage::F32 | Storage::BF16 => ", frozen",
        };
        format!("{name} of shape {:?}{frozen}", param.shape())
    };
    let mut lines: Vec<String> = params.iter().map(describe).collect();
    lines.extend(buffers.iter().map(|(name, buffer)| format!("{name}, a {buffer:?}")));
    check_same_across(axes, "model", &lines)
}

/// Fails unless every buffer is on the device of `axis`.
pub(super) fn check_buffers_on_mesh(
    operation: &'static str,
    axis: &Axis,
    buffers: &[(String, Buffer)],
) -> Result<()> {
    for (name, buffer) in buffers {
        ensure!(
            buffer.stored().device() == axis.device(),
            operation,
            "`{name}` is not on the mesh's device; build it on mesh.device()"
        );
    }
    Ok(())
}

/// Gives every rank's buffers the values of rank 0.
pub(super) fn take_first_ranks_buffers(axis: &Axis, buffers: &[(String, Buffer)]) -> Result<()> {
    for (_, buffer) in buffers {
        buffer.replace(axis.broadcast(&buffer.stored(), 0)?);
    }
    Ok(())
}

/// One rank's file may be bf16 and another's f32, and a collective takes one dtype.
fn widen_where_storage_differs(axis: &Axis, params: &[(String, Param)]) -> Result<()> {
    let dtypes =
        Vec::from_iter(params.iter().map(|(_, param)| param.storage().dtype().to_string()));
    let all = differing(axis, &dtypes)?.unwrap_or_default();
    for (index, (_, param)) in params.iter().enumerate() {
        if all.iter().any(|other| other[index] != dtypes[index]) {
            param.widen();
        }
    }
    Ok(())
}

/// Makes every rank's parameters those of rank 0. Ones that all ranks would make alike stay unmade.
pub(super) fn take_first_ranks_values(axis: &Axis, params: &[(String, Param)]) -> Result<()> {
    widen_where_storage_differs(axis, params)?;
    let recipes: Vec<String> =
        params.iter().map(|(_, param)| param.recipe_identity().unwrap_or_default()).collect();
    let all = differing(axis, &recipes)?.unwrap_or_default();
    for (index, ((_, param), recipe)) in params.iter().zip(&recipes).enumerate() {
        if recipe.is_empty() || all.iter().any(|other| other[index] != *recipe) {
            let value = param.local_value_to_update()?;
            axis.group().broadcast(vec![axis.span(&value)?], 0)?.wait()?;
        }
    }
    Ok(())
}
