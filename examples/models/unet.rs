//! A model whose one image is too much for a device. It has no hints, and makes its own data.

use hetr::data::Arrays;
use hetr::ndarray::Array4;
use hetr::nn::{BatchNorm, Convolution, Linear};
use hetr::{Graph, Tensor, Window};

use crate::task::Task;

/// A U-Net of three levels that finds discs in one noisy image of `size` by `size`.
pub fn unet<'g>(g: &'g Graph, size: usize) -> Task<'g> {
    let (batch, space) = (g.axis("batch", 1), [g.axis("height", size), g.axis("width", size)]);
    let [grey, class] = [g.axis("channel", 1), g.axis("class", 1)];
    let image = g.input::<f32>("image", [batch, space[0], space[1], grey]);
    let mask = g.input::<f32>("mask", [batch, space[0], space[1], class]);
    let window = |x: Tensor<'g>, size| Window::new(&x.axes()[1..3], size);
    let block = |name: &str, x, channels| {
        let channel = g.axis("channel", channels);
        let layer = |x: Tensor<'g>, name| {
            g.scope(name, || {
                let convolution =
                    Convolution::new("conv", &window(x, 3).padding(1), x.axes()[3], channel);
                BatchNorm::new("norm", channel).apply(convolution.no_bias().apply(x)).relu()
            })
        };
        g.scope(name, || ["first", "second"].into_iter().fold(x, layer))
    };

    let (mut x, mut skips) = (image, Vec::new());
    for channels in [16, 32] {
        x = block(&format!("down{channels}"), x, channels);
        skips.push((x, channels));
        x = x.max_pool(&window(x, 2).stride(2));
    }
    x = block("bottom", x, 64);
    for (skip, channels) in skips.into_iter().rev() {
        let larger = x.upsample(&x.axes()[1..3], 2);
        x = block(&format!("up{channels}"), g.concat([skip, larger], skip.axes()[3]), channels);
    }
    let error = Linear::new("out", x.axes()[3], class).apply(x).sigmoid() - mask;

    let is_disc =
        |y: usize, x: usize| (y % 64).abs_diff(32).pow(2) + (x % 48).abs_diff(24).pow(2) < 400;
    let discs = Array4::from_shape_fn((1, size, size, 1), |(_, y, x, _)| f32::from(is_disc(y, x)));
    let noisy = Array4::from_shape_fn(discs.dim(), |(_, y, x, _)| {
        discs[[0, y, x, 0]] + ((y * y + 7 * x * y + x) % 17) as f32 / 8.0
    });
    Task {
        loss: (error * error).mean(error.axes()),
        batch: Arrays::new().with("image", &noisy).with("mask", &discs),
    }
}
