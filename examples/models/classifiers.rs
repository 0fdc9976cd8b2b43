//! Networks that sort images of 28 by 28 into ten classes.

use hetr::nn::{Convolution, Linear};
use hetr::{Axis, Tensor, Window};

pub const SIDE: usize = 28;
pub const CLASSES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Model {
    /// A 784-512-512-10 MLP
    Mlp,
    /// 3x3 convolutions of 32 and 64 channels, then 128 hidden units
    Cnn,
    /// 5x5 convolutions of 20 and 50 channels, then 512 hidden units
    Lenet,
}

impl Model {
    pub fn batch(self) -> usize {
        if self == Self::Cnn { 64 } else { 128 }
    }

    /// From `f32[batch, y, x]` to `f32[batch, class]`.
    pub fn logits(self, images: Tensor<'_>) -> Tensor<'_> {
        let (g, space) = (images.graph(), &images.axes()[1..]);
        let (x, hidden) = match self {
            Self::Mlp => (images, &[512, 512][..]),
            Self::Cnn => (features(images, Window::new(space, 3).padding(1), [32, 64]), &[128][..]),
            Self::Lenet => (features(images, Window::new(space, 5), [20, 50]), &[512][..]),
        };
        let x = hidden.iter().enumerate().fold(x, |x, (layer, &units)| {
            dense(&format!("dense{layer}"), x, g.axis(&format!("hidden{layer}"), units)).relu()
        });
        dense("out", x, g.axis("class", CLASSES))
    }
}

fn dense<'g>(name: &str, x: Tensor<'g>, to: Axis<'g>) -> Tensor<'g> {
    Linear::new(name, &x.axes()[1..], to).apply(x)
}

/// Convolutions, each with ReLU and a 2 by 2 maximum.
fn features<'g>(images: Tensor<'g>, window: Window<'g>, channels: [usize; 2]) -> Tensor<'g> {
    let (g, pool) = (images.graph(), Window::new(window.axes(), 2));
    let grey = images.broadcast([images.axes(), vec![g.axis("grey", 1)]].concat());
    channels.into_iter().enumerate().fold(grey, |x, (layer, channels)| {
        let (from, to) = (x.axes()[3], g.axis(&format!("channel{layer}"), channels));
        Convolution::new(&format!("conv{layer}"), &window, from, to).apply(x).relu().max_pool(&pool)
    })
}
