//! Weights that a device keeps packed act like any others.

use hetr_graph::op::{self, Role, WindowAxis};
use hetr_graph::program::{Call, Fused, Instr, Program, Step, Storage, VariableSlot, View};
use hetr_graph::{DType, Element, Scalar};

use super::{Case, Cpu, InstructionSet, Memory, call, matmul, operand, positions, run};
use crate::client::Open;
use crate::{Access, Client, Loan};

const COLUMNS: usize = 70;

/// A device with a layer, whose weights are a variable.
struct Layer {
    cpu: Open<Cpu>,
    slot: VariableSlot,
    /// The same call with all its operands in the arena, where nothing stays packed.
    case: Case,
    call: Call,
}

impl Layer {
    /// A matmul, or a convolution with its filter laid out as in PyTorch.
    fn new(instructions: InstructionSet, seed: u64) -> Self {
        let mut case = Case { is_tidy: true, ..Case::on_cpus(seed) };
        let [left, right, result] =
            if seed.is_multiple_of(3) { [DType::F32; 3] } else { case.narrow_dtypes() };
        let mut call = if seed.is_multiple_of(2) {
            let strides = case.rng.pick(&[[COLUMNS, 1], [1, 37]]).into();
            let views = [
                case.dense(left, &[9, 37]),
                case.strided(right, &[37, COLUMNS], strides),
                case.dense(result, &[9, COLUMNS]),
            ];
            let super::Kernel::Call(call) = matmul(&[], [9, 37, COLUMNS], views) else {
                unreachable!()
            };
            *call
        } else {
            let shapes: [&[usize]; 3] = [&[1, 9, 1, 19], &[3, 19, 1, COLUMNS], &[1, 9, 1, COLUMNS]];
            let views = [
                case.dense(left, shapes[0]),
                case.strided(right, shapes[1], vec![1, 3, 0, 57]),
                case.dense(result, shapes[2]),
            ];
            let window_axes = vec![WindowAxis { stride: 1, dilation: 1, padding: [1, 1] }];
            let tensors = views.iter().zip(shapes).map(|(view, shape)| operand(view, shape));
            call(op::Convolution { result: Role::Output, window_axes }, tensors.collect())
        };
        call.rounds_weights = [left, right] == [DType::BF16, DType::F32];
        call.inputs.extend(case.zero_points([left, right]).0);
        let slot = VariableSlot {
            name: "weights".into(),
            bytes: call.inputs[1].shape.iter().product::<usize>() * right.size(),
        };
        let mut layer = Self { cpu: Cpu::open(instructions, 3).unwrap(), slot, case, call };
        let mut stored = layer.call.clone();
        stored.inputs[1].view =
            View { storage: Storage::Variable(0), offset: 0, ..stored.inputs[1].view.clone() };
        layer.load(0, layer.call.clone().into());
        layer.load(1, stored.into());
        layer
    }

    fn load(&mut self, id: u64, kernel: super::Kernel) {
        let (all, variables) = (0..self.case.memory.0.len(), vec![self.slot.clone()]);
        let steps = vec![Step::Kernel(kernel)];
        let program = Program {
            steps,
            arena_bytes: all.end,
            variables,
            inputs: vec![all.clone()],
            results: vec![all],
            ..Program::default()
        };
        self.cpu.load(id, &program).unwrap();
    }

    /// Changes the weights in the arena, and returns their bytes.
    fn draw(&mut self, value: Option<f64>) -> Vec<u8> {
        let weights = &self.call.inputs[1];
        for index in positions(&weights.shape) {
            let draw = value.unwrap_or_else(|| self.case.rng.below(100) as f64);
            self.case.memory.set(&weights.view, &index, Scalar::Float(draw));
        }
        self.case.memory.0[weights.view.offset..][..self.slot.bytes].to_vec()
    }

    /// Packing starts with the second run.
    fn assert_agrees(&mut self) {
        let output = self.call.output().clone();
        let [expected, first, second] = [0, 1, 1].map(|id| {
            let memory = Memory(run(&mut self.cpu, id, &self.case.memory.0).0);
            Vec::from_iter(
                positions(&output.shape).map(|at| f64::from_scalar(memory.get(&output.view, &at))),
            )
        });
        assert!(first == expected && second == expected, "{:?}", self.call);
    }

    fn is_plain(&self) -> bool {
        self.cpu.variables["weights"].0.is_plain()
    }
}

#[test]
#[allow(unsafe_code)]
fn packed_weights_follow_every_write_and_read_back_whole() {
    for (instructions, seed) in
        InstructionSet::all().flat_map(|set| (0..18).map(move |seed| (set, seed)))
    {
        let mut layer = Layer::new(instructions, seed);
        let slot = layer.slot.clone();
        for _ in 0..2 {
            let bytes = layer.draw(None);
            layer
                .cpu
                .variable(&slot, Access::Replace, &mut |own| own.copy_from_slice(&bytes))
                .unwrap();
            layer.assert_agrees();
            assert_eq!(
                layer.is_plain(),
                layer.call.rounds_weights,
                "{instructions:?}: {:?}",
                layer.call
            );
            layer.cpu.variable(&slot, Access::Read, &mut |own| assert!(*own == bytes)).unwrap();
            layer.assert_agrees();
        }

        // The lender writes without a word.
        let mut lent = vec![0u32; slot.bytes.div_ceil(4)];
        let start = lent.as_mut_ptr().cast::<u8>();
        // SAFETY: the memory outlives the loan, and is written only between runs.
        let loan = unsafe { Loan::new(std::ptr::slice_from_raw_parts_mut(start, slot.bytes)) };
        assert!(layer.cpu.lend(&slot, Some(loan)).unwrap());
        for _ in 0..2 {
            // SAFETY: both have this length.
            unsafe { start.copy_from(layer.draw(None).as_ptr(), slot.bytes) };
            layer.assert_agrees();
        }
        layer.cpu.lend(&slot, None).unwrap();

        let dtype = layer.call.inputs[1].view.dtype;
        let all = View { storage: Storage::Variable(0), offset: 0, dtype, strides: vec![1] };
        for value in [2.0, 3.0] {
            run(&mut layer.cpu, 1, &layer.case.memory.0);
            let fill = Instr::Constant(dtype.cast(Scalar::Float(value)));
            layer.load(
                2,
                super::Kernel::Fused(Fused::writing(&[slot.bytes / dtype.size()], fill, &all)),
            );
            run(&mut layer.cpu, 2, &layer.case.memory.0);
            layer.draw(Some(value));
            layer.assert_agrees();
            assert!(layer.is_plain());
        }
    }
}
