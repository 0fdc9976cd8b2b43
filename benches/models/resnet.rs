//! ResNet-50, as torchvision has it.

use hetr::nn::{BatchNorm, Convolution, Linear};
use hetr::{Tensor, Window};

pub const SIDE: usize = 224;
pub const CLASSES: usize = 1000;
const BLOCKS: [usize; 4] = [3, 4, 6, 3];

/// A convolution of `[size, stride, channels]`, and its batch norm.
fn layer<'g>(name: &str, x: Tensor<'g>, [size, stride, channels]: [usize; 3]) -> Tensor<'g> {
    let (g, axes) = (x.graph(), x.axes());
    let window = Window::new(&axes[1..3], size).stride(stride).padding(size / 2);
    let channel = g.axis("channel", channels);
    g.scope(name, || {
        let y = Convolution::new("conv", &window, axes[3], channel).no_bias().apply(x);
        BatchNorm::new("norm", channel).apply(y)
    })
}

/// From `f32[batch, y, x, channel]` to `f32[batch, class]`.
pub fn logits(images: Tensor<'_>) -> Tensor<'_> {
    let (g, stem) = (images.graph(), layer("stem", images, [7, 2, 64]).relu());
    let mut x = stem.max_pool(&Window::new(&stem.axes()[1..3], 3).stride(2).padding(1));
    for (stage, count) in BLOCKS.into_iter().enumerate() {
        for block in 0..count {
            let (width, stride) = (64 << stage, if block == 0 && stage > 0 { 2 } else { 1 });
            x = g.scope(&format!("block{stage}{block}"), || {
                let y = layer("reduce", x, [1, 1, width]).relu();
                let y = layer("mix", y, [3, stride, width]).relu();
                let skip = if block == 0 { layer("skip", x, [1, stride, 4 * width]) } else { x };
                (layer("expand", y, [1, 1, 4 * width]) + skip).relu()
            });
        }
    }
    Linear::new("out", x.axes()[3], g.axis("class", CLASSES)).apply(x.mean(&x.axes()[1..3]))
}
