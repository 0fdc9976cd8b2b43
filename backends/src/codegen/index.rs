//! The arithmetic of strided positions.

/// A length and a stride.
pub type Axis = (usize, usize);

/// Named axes with their lengths, outermost first.
pub type Axes<'a> = Vec<(&'a str, usize)>;

/// The same elements in the same order, on as few axes as possible.
pub fn merged(axes: impl IntoIterator<Item = Axis>) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for (len, stride) in axes.into_iter().filter(|&(len, _)| len != 1) {
        match merged.last_mut() {
            Some(outer) if stride.checked_mul(len) == Some(outer.1) => {
                *outer = (outer.0 * len, stride)
            }
            _ => merged.push((len, stride)),
        }
    }
    merged
}

/// The offset of an element, and the largest number on the way to it. Each part has the name of a
/// row-major position among some axes.
pub fn offset<'a>(parts: impl IntoIterator<Item = (&'a str, Vec<Axis>)>) -> (String, usize) {
    let (mut terms, mut span, mut largest) = (Vec::new(), 0, 0);
    for (position, axes) in parts {
        let mut inner = 1;
        for (depth, (len, stride)) in merged(axes).into_iter().enumerate().rev() {
            if stride > 0 {
                let steps = [('/', inner), ('%', if depth > 0 { len } else { 1 }), ('*', stride)];
                let steps = steps.into_iter().filter(|&(_, by)| by > 1);
                terms.push(steps.fold(position.into(), |x, (op, by)| format!("{x} {op} {by}")));
            }
            span += (len - 1) * stride;
            inner *= len;
        }
        largest = largest.max(inner);
    }
    (if terms.is_empty() { "0".into() } else { terms.join(" + ") }, largest.max(span))
}

pub fn count(axes: &[(&str, usize)]) -> usize {
    axes.iter().map(|(_, len)| len).product()
}
