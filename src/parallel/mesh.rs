//! Ranks arranged in a grid with named axes.

use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use gradmesh_comms::Collective;

use super::Axis;
use super::agreement::check_same;
use super::axis::Group;
use super::fake_group::FakeGroup;
use super::group::Erased;
use super::waits::Waits;
use crate::accel::{Accelerator, AnyBuffer, Device, Trace, row_major_strides, size_class};
use crate::error::ensure;
use crate::{Error, Result};

/// This rank's device, and its place in a grid of all ranks.
///
/// Ranks fill the grid in row-major order, so neighbours along the last axis have consecutive
/// numbers, and are usually on one machine.
#[derive(Clone)]
pub struct DeviceMesh {
    world: Axis,
    axes: Vec<Axis>,
    /// Each place's rank in the whole job, in row-major order, for this grid and those beside it.
    grids: Vec<Vec<usize>>,
    job: Rc<Job>,
}

/// All ranks of the job, from which every group is made.
struct Job {
    everyone: Axis,
    split: Box<Split>,
    /// Like `split`, but the group becomes a job of its own.
    secede: Box<Secede>,
    waits: Rc<Waits>,
}

type Split = dyn Fn(&[Vec<usize>]) -> Result<Group>;
type Secede = dyn Fn(&[Vec<usize>]) -> Result<Rc<Job>>;
type Shape<'a> = [(&'a str, usize)];

impl Job {
    fn new<C: Collective<AnyBuffer>>(
        device: Device,
        world: C,
        waits: Rc<Waits>,
        unlike_devices: bool,
    ) -> Result<Rc<Self>> {
        let world = Rc::new(world);
        let everyone = Axis::of_job(&device, world.clone(), unlike_devices)?;
        let (parent, shared_waits) = (Rc::clone(&world), Rc::clone(&waits));
        let secede = Box::new(move |groups: &[Vec<usize>]| {
            Self::new(device.clone(), parent.split(groups)?, shared_waits.clone(), unlike_devices)
        });
        let split =
            Box::new(move |groups: &[Vec<usize>]| Ok(Rc::new(world.split(groups)?) as Group));
        Ok(Rc::new(Self { everyone, split, secede, waits }))
    }

    /// The one of `lines` that this rank is in. Together they hold every rank once.
    fn axis(&self, name: &str, lines: &[Vec<usize>]) -> Result<Axis> {
        let is_everyone = lines.len() == 1 && lines[0].is_sorted();
        let group = if is_everyone { self.everyone.shared_group() } else { (self.split)(lines)? };
        Ok(self.axis_over(name, group, lines))
    }

    /// `group` is the one of `lines` that this rank is in.
    fn axis_over(&self, name: &str, group: Group, lines: &[Vec<usize>]) -> Axis {
        let rank = self.everyone.rank();
        let members = lines.iter().find(|line| line.contains(&rank)).cloned().unwrap_or_default();
        self.everyone.sibling(name, group, members)
    }
}

/// Cuts each of `grids`, of `sizes`, into the smaller grids that span the dimensions `kept`.
fn subgrids(grids: &[Vec<usize>], sizes: &[usize], kept: &[usize]) -> Vec<Vec<usize>> {
    let strides = row_major_strides(sizes);
    let offsets = |dims: &[usize]| {
        dims.iter().fold(vec![0], |offsets: Vec<usize>, &dim| {
            let stride = strides[dim];
            offsets
                .iter()
                .flat_map(|first| (0..sizes[dim]).map(move |at| first + at * stride))
                .collect()
        })
    };
    let others: Vec<usize> = (0..sizes.len()).filter(|dim| !kept.contains(dim)).collect();
    let (corners, within) = (offsets(&others), offsets(kept));
    let parts = grids.iter().flat_map(|grid| corners.iter().map(move |corner| (grid, corner)));
    parts
        .map(|(grid, corner)| within.iter().map(|offset| grid[corner + offset]).collect())
        .collect()
}

fn check_shape(shape: &Shape, order: &[usize], ranks: usize) -> std::result::Result<(), String> {
    let places = shape.iter().fold(1usize, |places, &(_, size)| places.saturating_mul(size));
    if places != ranks {
        return Err(format!(
            "has {places} places, but the job has {ranks} ranks; make the product of its sizes \
             equal to the count of ranks"
        ));
    }
    let mut names = HashSet::new();
    if let Some((name, _)) = shape.iter().find(|(name, _)| !names.insert(name)) {
        return Err(format!("has two axes named {name}"));
    }
    let listed: HashSet<_> = order.iter().filter(|&&rank| rank < ranks).collect();
    if (listed.len(), order.len()) != (ranks, ranks) {
        return Err(format!("is filled with {order:?}; list each of the {ranks} ranks once"));
    }
    Ok(())
}

impl DeviceMesh {
    /// Arranges the ranks of `world` by `shape`, a name and a size for each axis. Every rank calls
    /// it, with the same shape.
    pub fn new<'a, A: Accelerator, C: Collective<A::Buffer>>(
        accelerator: A,
        world: C,
        shape: impl IntoIterator<Item = (&'a str, usize)>,
    ) -> Result<Self> {
        let ranks: Vec<usize> = (0..world.size()).collect();
        Self::from_ranks(accelerator, world, shape, &ranks)
    }

    /// Like [`new`](Self::new), with the grid filled by `ranks` in row-major order. For the shape
    /// `[("dp", 2), ("tp", 2)]`, the list `[0, 2, 1, 3]` makes the `tp` groups {0, 2} and {1, 3}.
    pub fn from_ranks<'a, A: Accelerator, C: Collective<A::Buffer>>(
        accelerator: A,
        world: C,
        shape: impl IntoIterator<Item = (&'a str, usize)>,
        ranks: &[usize],
    ) -> Result<Self> {
        Self::arrange(Self::job(accelerator, world, false)?, &Vec::from_iter(shape), ranks)
    }

    /// The mesh of `shape` as `rank` sees it, with no other process and no device.
    ///
    /// Its tensors have shapes and no values: kernels and collectives do nothing, and a read gives
    /// zeros. It counts its tensors' memory, rounded as on WGPU, so a step on it shows about what
    /// that step needs. See [`graph`](crate::graph).
    pub fn traced<'a>(
        rank: usize,
        shape: impl IntoIterator<Item = (&'a str, usize)>,
    ) -> Result<Self> {
        Self::fake(Trace::new(size_class), rank, &Vec::from_iter(shape), false)
    }

    pub(crate) fn fake(
        trace: Trace,
        rank: usize,
        shape: &Shape,
        unlike_devices: bool,
    ) -> Result<Self> {
        const MOST_RANKS: usize = 1 << 24;
        let size = shape.iter().fold(1usize, |places, &(_, size)| places.saturating_mul(size));
        ensure!(size <= MOST_RANKS, "mesh", "{shape:?} is past the limit of {MOST_RANKS} ranks");
        ensure!(rank < size, "mesh", "{shape:?} has no rank {rank}");
        Self::arrange(
            Self::job(trace, FakeGroup { rank, size }, unlike_devices)?,
            shape,
            &Vec::from_iter(0..size),
        )
    }

    fn job<A: Accelerator, C: Collective<A::Buffer>>(
        accelerator: A,
        world: C,
        unlike_devices: bool,
    ) -> Result<Rc<Job>> {
        let device = Device::new(accelerator);
        let waits = Waits::new(&device);
        Job::new(device, Erased::new(world, &waits), waits, unlike_devices)
    }

    fn arrange(job: Rc<Job>, shape: &Shape, order: &[usize]) -> Result<Self> {
        let described: Vec<_> = shape.iter().map(|(name, size)| format!("{name}={size}")).collect();
        let described = format!("[{}]", described.join(", "));
        check_same(&job.everyone, "mesh", &[described.clone(), format!("the ranks {order:?}")])?;
        check_shape(shape, order, job.everyone.size())
            .map_err(|problem| Error::Input(format!("the mesh {described} {problem}")))?;
        let (grids, sizes) =
            (vec![order.to_vec()], Vec::from_iter(shape.iter().map(|&(_, size)| size)));
        let axes = shape
            .iter()
            .enumerate()
            .map(|(dim, (name, _))| job.axis(name, &subgrids(&grids, &sizes, &[dim])));
        Ok(Self { world: job.everyone.clone(), axes: axes.collect::<Result<_>>()?, grids, job })
    }

    /// The mesh of the ranks that differ from this one only along the axes `names`, in that order.
    /// It has the same axes, and its [`world`](Self::world) is those ranks as one group.
    ///
    /// Every rank of the job calls it.
    pub fn submesh(&self, names: &[&str]) -> Result<Self> {
        let axes = names.iter().map(|name| self.axis(name)).collect::<Result<Vec<_>>>()?;
        let place = |axis: &Axis| self.axes.iter().position(|known| known == axis);
        let kept: Vec<usize> = axes.iter().filter_map(place).collect();
        let distinct = kept.iter().collect::<HashSet<_>>().len() == kept.len();
        ensure!(distinct, "submesh", "{names:?} names an axis twice");
        check_same(&self.job.everyone, "submesh", &[format!("{names:?}")])?;
        let grids = subgrids(&self.grids, &Vec::from_iter(self.axes.iter().map(Axis::size)), &kept);
        let world = match &axes[..] {
            [only] => only.clone(),
            _ => self.job.axis(&names.join("+"), &grids)?,
        };
        Ok(Self { world, axes, grids, job: Rc::clone(&self.job) })
    }

    /// A group of two neighbours along the axis `name`: its ranks `first` and `first + 1`, or the
    /// next two, and so on. A rank that is left over is alone. Every rank of the job calls it.
    pub(super) fn pairs(&self, name: &str, first: usize) -> Result<Axis> {
        let sizes = Vec::from_iter(self.axes.iter().map(Axis::size));
        let dim = Vec::from_iter(self.axes.iter().position(|axis| axis.name() == name));
        let mut groups = Vec::new();
        for line in subgrids(&self.grids, &sizes, &dim) {
            let (alone, paired) = line.split_at(first);
            groups.extend(alone.chunks(1).chain(paired.chunks(2)).map(<[usize]>::to_vec));
        }
        Ok(self.job.axis_over(name, (self.job.split)(&groups)?, &groups))
    }

    /// All ranks of the job in another `shape`. Every rank calls it.
    pub(crate) fn rearranged(&self, shape: &Shape) -> Result<Self> {
        Self::arrange(Rc::clone(&self.job), shape, &Vec::from_iter(0..self.job.everyone.size()))
    }

    /// The mesh of `shape` of only the ranks `kept`, which ascend. The others get `None`, and it never
    /// needs them. Every rank calls it.
    pub(crate) fn among(&self, kept: &[usize], shape: &Shape) -> Result<Option<Self>> {
        let (everyone, is_kept) = (&self.job.everyone, |rank| kept.binary_search(&rank).is_ok());
        if kept.len() == everyone.size() {
            return self.rearranged(shape).map(Some);
        }
        let alone = (0..everyone.size()).filter(|&rank| !is_kept(rank)).map(|rank| vec![rank]);
        let job = (self.job.secede)(&Vec::from_iter(alone.chain([kept.to_vec()])))?;
        let order = Vec::from_iter(0..kept.len());
        is_kept(everyone.rank()).then(|| Self::arrange(job, shape, &order)).transpose()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        self.world.device()
    }

    /// This rank's number among the mesh's ranks.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The count of the mesh's ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// The name of the transport between ranks, such as `tcp`.
    pub fn transport(&self) -> &'static str {
        self.world.group().transport()
    }

    /// The mesh's ranks as one group, for collectives on plain tensors and host data.
    pub fn world(&self) -> &Axis {
        &self.world
    }

    /// The result of `work`, and the time that it took apart from waiting for collectives.
    pub(crate) fn busy_time<T>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, std::time::Duration)> {
        self.job.waits.busy_time(work)
    }

    /// The axis called `name`.
    pub fn axis(&self, name: &str) -> Result<Axis> {
        self.axes.iter().find(|axis| axis.name() == name).cloned().ok_or_else(|| {
            let names: Vec<&str> = self.axes.iter().map(Axis::name).collect();
            Error::invalid("mesh", format!("it has no axis {name:?}, only {names:?}"))
        })
    }
}

impl fmt::Debug for DeviceMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceMesh({:?})", self.axes)
    }
}
