//! What either end does with a package, without its network.

use hetr_comm::channel::Prefix;
use hetr_graph::DType;

use super::network::package::decode;
use super::protocol::{FIELDS, Join, Message, Task, Upload};

/// The first byte is the length of the header, and the rest after that are the elements.
pub fn package(bytes: &[u8]) -> bool {
    let Some((&header, rest)) = bytes.split_first() else { return false };
    let Some(bodies) = (rest.len() as u64).checked_sub(header.into()) else { return false };
    decode(Prefix { header: header.into(), bodies }, rest).is_ok_and(|package| {
        Join::open(package.clone()).is_ok()
            || Upload::open(package.clone()).is_ok()
            || Task::open(package).map(|(task, _)| task.due()).is_ok()
    })
}

pub fn package_seeds() -> Vec<Vec<u8>> {
    let upload = Upload { round: 1, clients: vec![0], missing: Vec::new(), samples: 5 };
    let fields = postcard::to_stdvec(&upload).expect("it encodes");
    let arrays = vec![(FIELDS, DType::U8, vec![fields.len()]), ("w", DType::F32, vec![2, 1])];
    let header = postcard::to_stdvec(&(Upload::CODE, arrays)).expect("it encodes");
    vec![[vec![header.len() as u8], header, fields, vec![0; 8]].concat()]
}
