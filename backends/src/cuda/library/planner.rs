//! cuBLASLt and cuDNN for one GPU. Each is loaded for the first program that has work for it.

use super::blas::{self, Blas};
use super::dnn::{self, Dnn};
use crate::cuda::driver::Context;
use crate::cuda::render::{Libraries, Problem};
use crate::cuda::stream::Stream;
use crate::{Error, Settings};

pub enum Plan {
    Gemm(blas::Plan),
    Convolution(dnn::Plan),
}

#[derive(Default)]
pub struct Handles {
    blas: Option<Blas>,
    dnn: Option<Dnn>,
}

impl Handles {
    /// `stream` is the one that the plan was made for.
    pub fn run(
        &self,
        plan: &Plan,
        tensors: &[u64],
        workspace: u64,
        stream: &Stream,
    ) -> Result<(), Error> {
        match (plan, self) {
            (Plan::Gemm(plan), Self { blas: Some(blas), .. }) => {
                blas.run(plan, tensors, workspace, stream)
            }
            (Plan::Convolution(plan), Self { dnn: Some(dnn), .. }) => {
                dnn.run(plan, tensors, workspace)
            }
            _ => unreachable!("a library made the plan"),
        }
    }
}

/// Makes the plans of one program.
pub struct Planner<'a> {
    pub handles: &'a mut Handles,
    pub context: Context,
    pub stream: &'a Stream,
    pub driver_major: i32,
    pub settings: Settings,
    /// An error is a library that is there but cannot start, as when memory is short. To go on
    /// without it would give other bits than the next run.
    pub plans: Result<Vec<Plan>, Error>,
}

impl Planner<'_> {
    /// The inner error says why there is no plan.
    fn attempt(&mut self, problem: &Problem) -> Result<Result<Plan, Error>, Error> {
        let (Handles { blas, dnn }, tf32) = (&mut *self.handles, self.settings.tf32);
        Ok(match problem {
            Problem::Gemm(gemm) => match (blas::version(self.driver_major), blas) {
                (Err(why), _) => Err(why),
                (_, Some(blas)) => blas.plan(gemm, tf32),
                (_, absent) => absent.insert(Blas::new(self.context)?).plan(gemm, tf32),
            }
            .map(Plan::Gemm),
            Problem::Convolution(problem) => match (dnn::version(self.driver_major), dnn) {
                (Err(why), _) => Err(why),
                (_, Some(dnn)) => dnn.plan(problem, tf32),
                (_, absent) => {
                    absent.insert(Dnn::new(self.context, self.stream)?).plan(problem, tf32)
                }
            }
            .map(Plan::Convolution),
        })
    }
}

impl Libraries for Planner<'_> {
    fn plan(&mut self, problem: &Problem) -> Option<[usize; 2]> {
        self.plans.as_ref().ok()?;
        let attempt = self.attempt(problem).map_err(|error| self.plans = Err(error)).ok()?;
        let plan = attempt.inspect_err(|why| {
            let what = match problem {
                // It is asked again without the epilogue.
                Problem::Gemm(gemm) if gemm.has_bias || gemm.activation.is_some() => return,
                Problem::Gemm(_) => "matmuls",
                Problem::Convolution(_) => "convolutions",
            };
            let some = if matches!(why, Error::Unavailable(_)) { "" } else { "some " };
            crate::cuda::report_slower_path(self.settings, &format!("{some}{what}"), why);
        });
        let (plan, plans) = (plan.ok()?, self.plans.as_mut().ok()?);
        let workspace_bytes = match &plan {
            Plan::Gemm(plan) => plan.workspace_bytes(),
            Plan::Convolution(plan) => plan.workspace_bytes,
        };
        plans.push(plan);
        Some([plans.len() - 1, workspace_bytes])
    }
}
