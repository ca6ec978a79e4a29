//! Ranks arranged in a grid with named axes.

use std::rc::Rc;

use gradmesh_comms::Collective;

use super::Axis;
use super::agreement::check_same;
use super::axis::Group;
use super::group::Erased;
use crate::accel::{Accelerator, Device};
use crate::{Error, Result};

/// This rank's device, and its place in a grid of all ranks.
///
/// Ranks fill the grid in row-major order, so neighbours along the last axis have consecutive
/// numbers, and are usually on one machine.
#[derive(Clone, Debug)]
pub struct DeviceMesh {
    world: Axis,
    axes: Vec<Axis>,
}

impl DeviceMesh {
    /// Arranges the ranks of `world` by `shape`, a name and a size for each axis. Every rank calls
    /// it, with the same shape.
    pub fn new<'a, A: Accelerator, C: Collective<A::Buffer>>(
        accelerator: A,
        world: C,
        shape: impl IntoIterator<Item = (&'a str, usize)>,
    ) -> Result<Self> {
        let shape: Vec<(&str, usize)> = shape.into_iter().collect();
        let (device, world) = (Device::new(accelerator), Rc::new(Erased::new(world)));
        let split = |groups: &[Vec<usize>]| Ok(Rc::new(world.split(groups)?) as Group);
        Self::arrange(&device, world.clone(), &shape, &split)
    }

    fn arrange(
        device: &Device,
        world: Group,
        shape: &[(&str, usize)],
        split: &dyn Fn(&[Vec<usize>]) -> Result<Group>,
    ) -> Result<Self> {
        let (own, ranks) = (world.rank(), world.size());
        let everyone = Axis::new("world", device, Rc::clone(&world), (0..ranks).collect());
        let described: Vec<_> = shape.iter().map(|(name, size)| format!("{name}={size}")).collect();
        let described = format!("[{}]", described.join(", "));
        check_same(&everyone, "mesh", std::slice::from_ref(&described))?;
        let places = shape.iter().fold(1usize, |places, &(_, size)| places.saturating_mul(size));
        if places != ranks {
            return Err(Error::Input(format!(
                "the mesh {described} has {places} places, but the job has {ranks} ranks; make \
                 the product of its sizes equal to the count of ranks"
            )));
        }

        let (mut axes, mut stride) = (Vec::<Axis>::new(), ranks);
        for &(name, size) in shape {
            if axes.iter().any(|axis| axis.name() == name) {
                return Err(Error::Input(format!(
                    "the mesh {described} has two axes named {name}"
                )));
            }
            stride /= size;
            let firsts = (0..ranks).filter(|rank| rank / stride % size == 0);
            let lines: Vec<Vec<usize>> = firsts
                .map(|first| (0..size).map(|place| first + place * stride).collect())
                .collect();
            let group = if size == ranks { Rc::clone(&world) } else { split(&lines)? };
            let members = lines.into_iter().find(|line| line.contains(&own)).unwrap_or_default();
            axes.push(Axis::new(name, device, group, members));
        }
        Ok(Self { world: everyone, axes })
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        self.world.device()
    }

    /// This rank's number among all ranks.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The count of all ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// The name of the transport between ranks, such as `tcp`.
    pub fn transport(&self) -> &'static str {
        self.world.group().transport()
    }

    /// All ranks as one group, for collectives on plain tensors and host data.
    pub fn world(&self) -> &Axis {
        &self.world
    }

    /// The axis called `name`.
    pub fn axis(&self, name: &str) -> Result<Axis> {
        self.axes.iter().find(|axis| axis.name() == name).cloned().ok_or_else(|| {
            let names: Vec<&str> = self.axes.iter().map(Axis::name).collect();
            Error::invalid("mesh", format!("it has no axis {name:?}, only {names:?}"))
        })
    }
}
