//! What NVIDIA's own libraries can check without a GPU. They come from wheels on `PYTHONPATH`.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use cudarc::cudnn::sys as cudnn;
use hetr_graph::DType;
use hetr_graph::op::{Real, Role};

use crate::cuda::cache::{self, Cache};
use crate::cuda::compiler::Compiler;
use crate::cuda::library::nccl::{Loopback, Nccl};
use crate::cuda::library::{blas, dnn, is_emulator, nvrtc};
use crate::cuda::render::{Activation, Convolution, Gemm, Matrices, functions_in, modules};

/// What a function's text holds, and what it then is. The first that fits counts.
const KINDS: [(&str, &str); 11] = [
    ("flash_forward<", "attention, tensor cores"),
    ("flash_by_queries<", "its gradient by queries"),
    ("flash_by_keys<", "its gradient by keys"),
    ("attend_once<", "attention, decoding"),
    ("attention_weights<", "attention, tiles"),
    ("matvec_", "matrix-vector"),
    ("tile_product<", "matmul without libraries"),
    ("part0(", "several in one launch"),
    ("totals[", "reductions"),
    ("combine<", "rows"),
    ("", "maps and others"),
];

/// The number before `unit` in a part of the assembler's report.
fn figure(report: &str, unit: &str) -> usize {
    let before = report.split_once(unit).map(|(before, _)| before.trim_end());
    before.and_then(|text| text.rsplit(' ').next()?.parse().ok()).unwrap_or(0)
}

#[test]
#[ignore = "needs NVIDIA's wheels and the kernels that the emulator ran: see scripts/test-cuda"]
fn nvrtc_compiles_every_cached_kernel_for_sm_80_and_sm_90_and_tuned_ones_spill_little() {
    assert!(!is_emulator(nvrtc::load().unwrap()));
    let cached = Cache::of_user();
    let sources: Vec<_> = cached.files().filter_map(|path| Some(cache::read(&path)?.0)).collect();
    // Modules share most of their kernels, and small ones are slow to compile for their size.
    let functions: BTreeSet<_> = sources.iter().flat_map(|source| functions_in(source)).collect();
    let functions = Vec::from_iter(&functions);
    let modules = modules(&functions);
    let texts: Vec<_> = modules.iter().map(|module| module.text.as_str()).collect();
    let checked = Cache { folder: cached.folder.map(|folder| folder.join("nvrtc")) };
    for architecture in [80, 90] {
        let reports =
            Compiler::new(architecture, i32::MAX).unwrap().reports(&texts, &checked).unwrap();
        let (mut table, mut functions) = (BTreeMap::<_, [usize; 5]>::new(), functions.iter());
        for (module, report) in modules.iter().zip(&reports) {
            let report = String::from_utf8_lossy(report);
            for (name, [_, text]) in module.names.iter().zip(&mut functions) {
                let (_, own) =
                    report.split_once(&format!("entry function '{name}'")).expect(&report);
                let own = own.split("entry function").next().unwrap();
                let [registers, shared, spills] =
                    ["registers", "bytes smem", "bytes spill stores"].map(|unit| figure(own, unit));
                let kind = KINDS.iter().position(|(mark, _)| text.contains(mark)).unwrap();
                assert!(registers > 0 && (kind > 5 || spills <= 256), "{own}{text}");
                let [count, most @ .., spilling] = table.entry(kind).or_default();
                (*count, *spilling) = (*count + 1, *spilling + usize::from(spills > 0));
                most.iter_mut()
                    .zip([registers, shared, spills])
                    .for_each(|(most, own)| *most = own.max(*most));
            }
        }
        println!(
            "sm_{architecture:<23} kernels  most registers  shared bytes  spilled bytes  that spill"
        );
        for (&kind, [count, registers, shared, spills, spilling]) in &table {
            println!(
                "{:<26} {count:>7} {registers:>15} {shared:>13} {spills:>14} {spilling:>11}",
                KINDS[kind].1
            );
        }
        assert_eq!(table.len(), KINDS.len(), "the emulator has not run every kind of kernel");
    }
    // What a GPU that is newer than the toolkit gets.
    let ptx = Compiler::new(9990, i32::MAX).unwrap().compile(texts[0]).unwrap();
    assert!(String::from_utf8_lossy(&ptx).contains(".entry hetr_0") && ptx.ends_with(&[0]));
}

#[test]
#[ignore = "needs NVIDIA's wheels: see scripts/test-cuda"]
fn cublaslt_takes_every_attribute_at_its_size() {
    assert_eq!(blas::version(13).unwrap(), [13, 1]);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let matrices = [true, false, false, false].map(|is_transposed| Matrices {
            dtype,
            is_transposed,
            leading: 64,
            step: 4096,
            alignment: 64,
        });
        let (scale, activation) = (Real(1.0), Some(Activation::Gelu));
        let gemm = Gemm {
            batch: 2,
            m: 64,
            n: 32,
            k: 16,
            matrices,
            scale,
            adds: true,
            has_bias: true,
            activation,
        };
        blas::Descriptors::new(&gemm, true).unwrap();
    }
}

#[test]
#[ignore = "needs NVIDIA's wheels: see scripts/test-cuda"]
fn cudnn_reads_shapes_and_layouts_as_they_are_meant() {
    assert_eq!(dnn::version(13).unwrap(), [9, 19]);
    // Two groups of 3 channels in and 5 out, on 9 by 14 points.
    let shapes = [vec![2, 6, 9, 14], vec![10, 3, 3, 2], vec![2, 10, 5, 12]];
    let [padding, strides, dilations] = [[1, 0], [2, 1], [1, 2]].map(Vec::from);
    let problem = Convolution {
        result: Role::Output,
        dtype: DType::BF16,
        shapes,
        groups: 2,
        padding,
        strides,
        dilations,
    };
    let dnn::Descriptors { input, filter, operation, .. } =
        dnn::Descriptors::new(&problem, false).unwrap();
    let ([mut output, mut lengths, mut steps], mut rank) = ([[0; 4]; 3], 0);
    let mut dtype = cudnn::cudnnDataType_t::CUDNN_DATA_FLOAT;
    // SAFETY: the descriptors are alive, and each list has room for four.
    #[rustfmt::skip]
    let statuses = unsafe {[
        cudnn::cudnnGetConvolutionNdForwardOutputDim(operation.raw, input.raw, filter.raw, 4, output.as_mut_ptr()),
        cudnn::cudnnGetTensorNdDescriptor(input.raw, 4, &mut dtype, &mut rank, lengths.as_mut_ptr(), steps.as_mut_ptr()),
    ]};
    assert_eq!(statuses, [cudnn::cudnnStatus_t::CUDNN_STATUS_SUCCESS; 2]);
    assert_eq!((&output[..], steps), (&problem.shapes[2][..], [9 * 14 * 6, 1, 14 * 6, 6]));
}

#[test]
#[ignore = "needs NVIDIA's wheels: see scripts/test-cuda"]
fn nccl_has_every_function_and_can_be_kept_to_loopback() {
    let (_loopback, nccl) = (Loopback::new().unwrap(), Nccl::load().unwrap());
    assert_eq!(nccl.version, [2, 28]);
    // After a random number, the family and the port comes the address on which it listens.
    assert_eq!(nccl.unique_id().unwrap().0[12..16], [127, 0, 0, 1]);
}
