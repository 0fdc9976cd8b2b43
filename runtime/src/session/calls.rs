//! Running plans: feeding the devices, and joining what they return.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use hetr_graph::{Array, Function, Type};
use hetr_launcher::{Job, MAX_CALLS, Request, Timings};

use super::{Session, answers, by_rank, replicas, sole_result};
use crate::compile::Compiled;
use crate::progress::Task;
use crate::trace::Trace;
use crate::{Device, Feed, Result};

/// A plan, and feeds that have been checked for it.
pub type Call<'a> = (&'a Arc<Compiled>, &'a [Feed<'a>]);

/// Calls that have been started. They are collected in the order in which they were submitted.
pub enum Submitted {
    Done(Vec<Vec<Array>>),
    Running(Vec<Arc<Compiled>>),
}

/// Those that any of the calls uses, in order.
fn devices<'a>(calls: &[Call<'a>]) -> BTreeSet<&'a Device> {
    calls.iter().flat_map(|(compiled, _)| &compiled.devices).collect()
}

impl Session {
    /// Runs a plan of `function` on feeds that have been checked.
    pub fn run(
        &mut self,
        compiled: &Arc<Compiled>,
        function: &Function,
        feeds: &[Feed<'_>],
    ) -> Result<Vec<Array>> {
        Ok(self.run_all(&[(compiled, feeds)], function)?.remove(0))
    }

    /// Runs plans of `function` in order. A device starts each as soon as it has done its part of
    /// the last, so the stages of a pipeline work on several at once.
    pub fn run_all(&mut self, calls: &[Call<'_>], function: &Function) -> Result<Vec<Vec<Array>>> {
        calls.iter().try_for_each(|(compiled, _)| self.prepare(compiled, function))?;
        let mut results = Vec::with_capacity(calls.len());
        for calls in calls.chunks(if self.config.trace.is_some() { 1 } else { MAX_CALLS }) {
            results.extend(self.execute(calls)?);
        }
        Ok(results)
    }

    /// Whether calls can run while their caller goes on. Ranks must agree on each, and a trace
    /// times each alone.
    pub fn can_overlap_calls(&self) -> bool {
        !self.is_spmd() && self.config.trace.is_none()
    }

    /// Starts what [`run_all`](Self::run_all) does, and leaves it running if it can.
    pub fn submit(&mut self, calls: &[Call<'_>], function: &Function) -> Result<Submitted> {
        if !self.can_overlap_calls() || calls.len() > MAX_CALLS {
            return self.run_all(calls, function).map(Submitted::Done);
        }
        calls.iter().try_for_each(|(compiled, _)| self.prepare(compiled, function))?;
        let owned = |(device, request)| {
            let Request::Run { ids, inputs, is_timed, buffer, .. } = request else {
                unreachable!()
            };
            let inputs = inputs.into_iter().map(|bytes| bytes.into_owned().into()).collect();
            (device, Request::Run { ids, inputs, is_timed, buffer, interrupt: None })
        };
        let requests = self.requests(calls, false)?.into_iter().map(owned).collect();
        self.on_job(Some(calls[0].0), |job| job.submit(by_rank(job, requests)))?;
        Ok(Submitted::Running(calls.iter().map(|&(compiled, _)| compiled.clone()).collect()))
    }

    /// The results of each call.
    pub fn collect(&mut self, submitted: Submitted) -> Result<Vec<Vec<Array>>> {
        let plans = match submitted {
            Submitted::Done(results) => return Ok(results),
            Submitted::Running(plans) => plans,
        };
        let calls = Vec::from_iter(plans.iter().map(|compiled| (compiled, &[][..])));
        let replies = self.on_job(Some(&plans[0]), Job::collect)?;
        Ok(self.join(&calls, answers(devices(&calls), replies, Some(&plans[0]))?))
    }

    /// Does all that comes before the first run of a plan.
    pub fn prepare(&mut self, compiled: &Arc<Compiled>, function: &Function) -> Result<()> {
        if !self.is_loaded(compiled) {
            let _task = Task::start("setting up the devices");
            self.check_room(compiled)?;
            self.agree(|| format!("starting {}", compiled.name()))?;
            self.start(compiled.devices.iter().cloned())?;
            self.settle(&compiled.homes, function)?;
            self.load(compiled)?;
        }
        Ok(())
    }

    /// Runs a plan that has run before, and returns each device's times in place of the results.
    pub fn profile(
        &mut self,
        compiled: &Arc<Compiled>,
        feeds: &[Feed<'_>],
    ) -> Result<Vec<Timings>> {
        Ok(self.timed((compiled, feeds))?.1)
    }

    /// Each device's results and times. Those go into the trace, if there is one.
    fn timed(&mut self, call: Call<'_>) -> Result<(Vec<Vec<u8>>, Vec<Timings>)> {
        self.config.trace.iter_mut().try_for_each(Trace::open)?;
        let before = SystemTime::now();
        let mut replies = self.feed(&[call], true)?;
        let span = before..SystemTime::now();
        let timings: Vec<_> = replies.iter_mut().map(Timings::take).collect();
        if let Some(trace) = &mut self.config.trace {
            trace.record(call.0, span, &timings);
        }
        Ok((replies, timings))
    }

    /// Has each device run on its inputs, and returns the replies.
    fn feed(&mut self, calls: &[Call<'_>], is_timed: bool) -> Result<Vec<Vec<u8>>> {
        for &(compiled, _) in calls {
            if !self.is_loaded(compiled) {
                self.load(compiled)?;
            }
        }
        let requests = self.requests(calls, is_timed)?;
        self.call(requests, Some(calls[0].0))
    }

    fn requests<'a>(
        &mut self,
        calls: &[Call<'a>],
        is_timed: bool,
    ) -> Result<Vec<(&'a Device, Request<'a>)>> {
        let first = calls[0].0;
        let is_interruptible = calls.len() == 1 && first.is_interruptible;
        let interrupt = self.config.interrupt.clone().filter(|_| is_interruptible);
        let (is_spmd, mut checksums) = (self.is_spmd(), Vec::new());
        let requests = devices(calls).into_iter().map(|device| {
            // The reply comes back in it, and may become a result.
            let buffer = match sole_result(first) {
                Some(ty) => self.spare.take(ty.bytes()),
                None => self.buffers.pop(),
            };
            let (mut ids, mut inputs) = (Vec::new(), Vec::new());
            for (call, &(compiled, feeds)) in calls.iter().enumerate() {
                if compiled.devices.binary_search(device).is_err() {
                    continue;
                }
                ids.push(compiled.id);
                let feeds = BTreeMap::from_iter(feeds.iter().map(|feed| (feed.name(), feed)));
                for (name, region) in compiled.part(device).iter().flat_map(|part| &part.inputs) {
                    let bytes = feeds[&**name].bytes(region)?;
                    if is_spmd {
                        checksums.extend(replicas::checksums(
                            (call, compiled),
                            device,
                            (name, region),
                            &bytes,
                        ));
                    }
                    inputs.push(bytes);
                }
            }
            let (buffer, interrupt) = (buffer.unwrap_or_default(), interrupt.clone());
            Ok((device, Request::Run { ids, inputs, is_timed, buffer, interrupt }))
        });
        let requests = requests.collect::<Result<_>>()?;
        self.checksums = checksums;
        Ok(requests)
    }

    /// The results of each call. With a trace there is one.
    pub(super) fn execute(&mut self, calls: &[Call<'_>]) -> Result<Vec<Vec<Array>>> {
        let replies = match self.config.trace {
            Some(_) => self.timed(calls[0])?.0,
            None => self.feed(calls, false)?,
        };
        Ok(self.join(calls, replies))
    }

    /// Makes whole results of the devices' shards.
    fn join(&mut self, calls: &[Call<'_>], replies: Vec<Vec<u8>>) -> Vec<Vec<Array>> {
        let array = |ty: &Type, buffer| Array::from_buffer(ty.dtype, ty.shape(), buffer);
        if let [(compiled, _)] = calls
            && let Some(ty) = sole_result(compiled)
        {
            return vec![replies.into_iter().map(|reply| array(ty, reply)).collect()];
        }
        let room = |ty: &Type| {
            array(ty, self.spare.take(ty.bytes()).unwrap_or_else(|| vec![0; ty.bytes()]))
        };
        let rooms = |(compiled, _): &Call<'_>| {
            let module = &compiled.plan.placed.module;
            Vec::from_iter(module.results.iter().map(|&id| room(&module[id].ty)))
        };
        let mut all = Vec::from_iter(calls.iter().map(rooms));
        for (device, reply) in devices(calls).into_iter().zip(replies) {
            let mut rest = &reply[..];
            for ((compiled, _), results) in calls.iter().zip(&mut all) {
                for (result, region) in compiled.plan.placed.results_on(device) {
                    let (result, bytes) = (&mut results[result], rest);
                    let len =
                        region.iter().map(Range::len).product::<usize>() * result.dtype().size();
                    result.write_region(&region, &bytes[..len]);
                    rest = &bytes[len..];
                }
            }
            self.buffers.push(reply);
        }
        all
    }
}
