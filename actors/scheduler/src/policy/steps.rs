//! Fits a step into its job's allocation, beside the steps that run there.

use std::collections::HashMap;

use itertools::Itertools;
use muster_schemas::{
    api::Refusal,
    gres::Asked,
    ids::{Name, StepId},
    job::Job,
    quota::GPU,
    request::{self, NodeRange, Share, Tenure},
    resources::Resources,
    step::{Distribution, StepRequest, StepSpec},
};

use super::choose::{self, Need};
use crate::state::{Room, State};

#[derive(Clone, Copy)]
struct Fitter<'a> {
    job: &'a Job,
    request: &'a StepRequest,
    need: Need,
    count_memory: bool,
    most_tasks: u32,
    /// If it is not empty, the number of tasks on each node.
    layout: &'a HashMap<&'a Name, usize>,
    gres: &'a Asked,
}

/// The step's shares. [`Refusal::Busy`] means that it will fit once other steps have ended.
pub fn place(state: &State, job: &Job, spec: &StepSpec) -> Result<Vec<Share>, Refusal> {
    let layout =
        if let Distribution::Arbitrary(nodes) = &spec.distribution { nodes.iter().counts() } else { HashMap::new() };
    let has_idle_threads = job.shares.iter().any(|share| share.threads.is_some());
    let narrowed =
        has_idle_threads.then(|| Job { shares: job.shares.iter().map(Share::usable).collect(), ..job.clone() });
    let job = narrowed.as_ref().unwrap_or(job);
    let (tasks, nodes) = (layout.values().sum::<usize>() as u32, layout.len() as u32);
    let laid_out = (tasks > 0).then(|| StepRequest {
        tasks: Some(tasks),
        nodes: Some(NodeRange { min: nodes, max: nodes }),
        required: layout.keys().copied().cloned().sorted().collect(),
        ..spec.request.clone()
    });
    let (request, settings) = (laid_out.as_ref().unwrap_or(&spec.request), &state.config.settings);
    let packed = settings.scheduling.packs_steps.then(|| StepRequest { pack: true, ..request.clone() });
    let request = packed.as_ref().unwrap_or(request);
    let nothing = Asked::default();
    let fitter = Fitter {
        job,
        request,
        need: need(job, request)?,
        count_memory: settings.count_memory,
        most_tasks: settings.max_tasks_per_node,
        layout: &layout,
        gres: request.gres.as_deref().unwrap_or(&nothing),
    };
    let room_of = |share: &Share| {
        state.index.node_numbers.get(&share.node).map(|number| state.index.nodes[*number].room.within(share))
    };
    let whole: Vec<Room> = job.shares.iter().map(|share| room_of(share).unwrap_or_default()).collect();
    let mut rooms = whole.clone();
    if !request.overlap {
        let places: HashMap<_, _> = job.shares.iter().enumerate().map(|(place, share)| (&share.node, place)).collect();
        let others =
            state.running_steps(job.id).filter(|step| step.key.step != StepId::Batch && !step.spec.request.overlap);
        for (step, share) in others.flat_map(|step| step.shares.iter().map(move |share| (step, share))) {
            let Some(room) = places.get(&share.node).map(|place| &mut rooms[*place]) else { continue };
            let memory_before = room.allocated.memory_mb;
            room.enter(share, true);
            if !step.spec.request.names_memory() {
                room.allocated.memory_mb = memory_before;
            }
        }
    }
    fitter.fit(&rooms).ok_or_else(|| match fitter.fit(&whole) {
        Some(_) => Refusal::Busy,
        None if (Fitter { count_memory: false, ..fitter }).fit(&whole).is_some() => Refusal::TooMuchMemory,
        None if request.gres.is_some()
            && (Fitter { gres: &Asked { is_none: true, ..Asked::default() }, ..fitter }).fit(&whole).is_some() =>
        {
            Refusal::Gres("the job was not given that many".into())
        }
        None => Refusal::TooManyCpus,
    })
}

/// The request of the step for which the job was made: the job has met the rest already.
pub fn whole_allocation(job: &Job, asked: &StepRequest) -> StepRequest {
    let &StepRequest { tasks_per_node, cpus_per_task, overcommit, .. } = asked;
    let (tasks, exact) = (Some(request::task_count(&job.shares)), cpus_per_task.is_some());
    let gres = asked
        .gres
        .as_ref()
        .map(|own| Asked { binding: own.binding(), frequency: own.frequency.clone(), ..Asked::default() }.into());
    StepRequest { tasks, tasks_per_node, cpus_per_task, overcommit, exact, gres, ..StepRequest::default() }
}

fn need(job: &Job, request: &StepRequest) -> Result<Need, Refusal> {
    if let Some(outside) = request.required.iter().find(|node| job.shares.iter().all(|share| share.node != **node)) {
        return Err(Refusal::NoSuchNodes(format!("{outside} is not in the allocation")));
    }
    let allocated = job
        .shares
        .iter()
        .skip(request.skipped_nodes as usize)
        .filter(|share| request.excluded.binary_search(&share.node).is_err())
        .count() as u32;
    let asked = request.nodes.map_or(1, |range| range.min);
    if asked > allocated {
        return Err(Refusal::TooManyNodes { allocated, asked });
    }
    let by_density = request.tasks.zip(request.tasks_per_node).map(|(tasks, most)| tasks.div_ceil(most));
    let max_nodes = request.nodes.map_or(allocated, |range| range.max.min(allocated));
    let pooled = request.gres.as_ref().and_then(|asked| asked.pooled());
    let max_nodes = max_nodes.min(pooled.map_or(u32::MAX, |pooled| pooled.count));
    let wanted_nodes = by_density
        .or(request.tasks.filter(|_| request.pack).map(|_| 1))
        .filter(|_| request.nodes.is_none())
        .unwrap_or(max_nodes)
        .min(max_nodes);
    let copies = request.tasks.unwrap_or(wanted_nodes.saturating_mul(request.tasks_per_node.unwrap_or(1)));
    // The step covers as many of the job's nodes as it has tasks for, unless it gave a range.
    let min_nodes = request.nodes.map_or(wanted_nodes, |range| range.min).min(copies);
    Ok(Need { copies, min_nodes, wanted_nodes, max_nodes })
}

impl Fitter<'_> {
    /// GPUs that are asked for in all are first looked for in even parts.
    fn fit(&self, rooms: &[Room]) -> Option<Vec<Share>> {
        let Some(pooled) = self.gres.pooled() else { return self.fit_with(rooms, 0) };
        let even_part = pooled.count.div_ceil(self.need.wanted_nodes.min(self.need.copies).max(1));
        [even_part, 1].into_iter().dedup().find_map(|least| self.fit_with(rooms, least))
    }

    fn fit_with(&self, rooms: &[Room], least_units: u32) -> Option<Vec<Share>> {
        let request = self.request;
        let is_named = |place: &usize| request.required.binary_search(&self.job.shares[*place].node).is_ok();
        let offer = |place: usize| (place, self.tasks_that_fit(&self.job.shares[place], &rooms[place], least_units));
        let is_pool = request.required.len() > self.need.max_nodes.min(self.need.copies) as usize;
        let required = (0..rooms.len()).filter(|place| !is_pool && is_named(place)).map(offer).collect();
        let others =
            (request.skipped_nodes as usize..rooms.len()).filter(|place| is_named(place) == is_pool).map(offer);
        let mut nodes = choose::nodes(&self.need, required, others)?;
        if request.pack {
            choose::pack(self.need.copies, &mut nodes)
        } else {
            choose::spread(self.need.copies, &mut nodes)
        }
        let mut units = nodes.iter().map(|(place, _)| (*place, 0)).collect_vec();
        if let Some(pooled) = self.gres.pooled() {
            units.iter_mut().for_each(|(place, units)| *units = pooled.each.copies_in(&rooms[*place].free(1)) as u32);
            (units.iter().map(|(_, units)| units).sum::<u32>() >= pooled.count).then_some(())?;
            choose::spread(pooled.count, &mut units);
        }
        let carve = |((place, tasks), (_, units)): (choose::Offer, choose::Offer)| {
            let (share, room) = (&self.job.shares[place], &rooms[place]);
            let resources = self.resources(share, room, tasks, units);
            self.has_room(room, &resources).then(|| room.carve(&share.node, tasks, resources, Tenure::Own))
        };
        nodes.into_iter().zip(units).map(carve).collect()
    }

    /// If it names none, it takes all that its job has asked for there.
    fn generic(&self, share: &Share, tasks: u32, units: u32) -> Resources {
        let mut all = self.gres.per_task.amounts.times(tasks.into());
        if self.gres.names_amounts() {
            all.raise_to(&self.gres.per_node(self.job.spec.request.chunks[0].shape.sockets));
            self.gres.pooled().into_iter().for_each(|pooled| all += &pooled.each.times(units.into()));
        } else if !share.resources.named.is_empty() {
            all.named = share.resources.named.clone();
            // A job that has its nodes to itself has more than it asked for.
            if let [chunk] = &self.job.spec.request.chunks[..] {
                let mut own = chunk.with_units(chunk.each.times(share.tasks.into()), chunk.units());
                own += &chunk.per_node;
                all.lower_to(&own);
            }
        }
        all
    }

    fn has_room(&self, room: &Room, wanted: &Resources) -> bool {
        let is_counted = self.count_memory && self.request.names_memory();
        Resources { memory_mb: if is_counted { wanted.memory_mb } else { 0 }, ..wanted.clone() }.fits_in(&room.free(1))
    }

    fn cpus_per_task(&self) -> u64 {
        self.request.cpus_per_task.unwrap_or(1).into()
    }

    fn is_exact(&self) -> bool {
        self.request.exact || self.gres.cpus_per_gpu > 0
    }

    fn resources(&self, share: &Share, room: &Room, tasks: u32, units: u32) -> Resources {
        let generic = self.generic(share, tasks, units);
        let cpus = if self.is_exact() {
            let of_gpus = generic.get(GPU).saturating_mul(self.gres.cpus_per_gpu.into());
            room.free(1).cpus.min(self.cpus_per_task() * u64::from(tasks)).max(of_gpus.min(share.resources.cpus))
        } else {
            share.resources.cpus
        };
        let of_gpus = Some(generic.get(GPU).saturating_mul(self.gres.memory_per_gpu_mb)).filter(|memory| *memory > 0);
        let asked = self
            .request
            .memory_per_node_mb
            .or(self.request.memory_per_cpu_mb.map(|each| each.saturating_mul(cpus)))
            .or(of_gpus);
        let per_cpu =
            self.job.spec.request.chunks.iter().map(|chunk| chunk.each.memory_mb / chunk.cpus_per_copy()).min();
        let whole = share.resources.memory_mb;
        let inherited = per_cpu.filter(|each| *each > 0).map_or(whole, |each| whole.min(each * cpus));
        Resources { cpus, memory_mb: asked.filter(|_| self.request.names_memory()).unwrap_or(inherited), ..generic }
    }

    fn tasks_that_fit(&self, share: &Share, room: &Room, units: u32) -> u32 {
        let (request, free) = (self.request, room.free(1));
        let cpus_are_free = if self.is_exact() { free.cpus > 0 } else { free.cpus == share.resources.cpus };
        if !cpus_are_free || request.excluded.binary_search(&share.node).is_ok() {
            return 0;
        }
        let laid_out = self.layout.get(&share.node).map(|tasks| *tasks as u32);
        let by_cpus = if request.overcommit { u64::MAX } else { free.cpus / self.cpus_per_task() };
        let most =
            by_cpus.min(laid_out.or(request.tasks_per_node).unwrap_or(u32::MAX).min(self.most_tasks).into()) as u32;
        let fits = |tasks: &u32| self.has_room(room, &self.resources(share, room, *tasks, units));
        (1..=most.min(self.need.copies)).rev().find(fits).unwrap_or(0)
    }
}
