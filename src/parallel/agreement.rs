//! Checks that ranks were started alike, before a difference can become a wrong result.

use super::Axis;
use crate::nn::Param;
use crate::{Error, Result};

/// Each rank's `lines`, or `None` if all ranks have the same. Only digests travel in that case.
fn differing(axis: &Axis, lines: &[String]) -> Result<Option<Vec<Vec<String>>>> {
    let text = lines.join("\0");
    let fnv = |digest: u64, byte: u8| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let digest = text.bytes().fold(0xcbf2_9ce4_8422_2325, fnv).to_le_bytes();
    if axis.exchange(&digest)?.iter().all(|other| *other == digest) {
        return Ok(None);
    }
    let parse =
        |text: &Vec<u8>| String::from_utf8_lossy(text).split('\0').map(Into::into).collect();
    Ok(Some(axis.exchange(text.as_bytes())?.iter().map(parse).collect()))
}

/// Fails on every rank, naming the first difference, unless all have the same `lines`.
pub(crate) fn check_same(axis: &Axis, subject: &str, lines: &[String]) -> Result<()> {
    let Some(all) = differing(axis, lines)? else { return Ok(()) };
    let rank = all.iter().position(|own| *own != all[0]).unwrap_or_default();
    let line = all[0].iter().zip(&all[rank]).take_while(|(a, b)| a == b).count();
    let [first, other] =
        [0, rank].map(|rank| all[rank].get(line).map_or("nothing more", |own| own));
    Err(Error::Input(format!(
        "the ranks differ in their {subject}: rank 0 has {first}, and rank {rank} has {other}; \
         start every rank with the same {subject}"
    )))
}

/// Makes every rank's parameters those of rank 0. Ones that all ranks would make alike stay unmade.
pub(super) fn take_first_ranks_values(axis: &Axis, params: &[(String, Param)]) -> Result<()> {
    let describe = |(name, param): &(String, Param)| {
        let frozen = if param.is_trainable() { "" } else { ", frozen" };
        format!("{name} of shape {:?}{frozen}", param.shape())
    };
    check_same(axis, "model", &params.iter().map(describe).collect::<Vec<_>>())?;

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
