//! The fuzz target for PMI.

use tokio::sync::mpsc::unbounded_channel;

use super::{
    exchange::Exchange,
    messages::{JobDescription, MAX_KEY, MAX_VALUE, PmiRequest},
    server::Server,
};

/// Gives the lines of `bytes` to two ranks in turn. A reply must be one line, a complaint must be escaped, and what
/// was put must be within the limits and come back.
pub fn pmi(bytes: &[u8]) {
    let description = JobDescription { name: "job".into(), size: 2, mapping: None };
    let (server, mut exchange) = (Server::new(description, unbounded_channel().0).unwrap(), Exchange::new(2));
    for (number, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
        let (request, reply) = server.host.answer(&String::from_utf8_lossy(line), 0);
        assert!(reply.is_none_or(|reply| !reply.contains('\n')));
        if let Some(PmiRequest::Put(key, value)) = &request {
            assert!(key.len() <= MAX_KEY && value.len() <= MAX_VALUE);
            let (_, found) = server.host.answer(&format!("cmd=get key={key}"), 0);
            assert_eq!(found, Some(format!("get_result rc=0 value={value}")));
        }
        match request.map_or(Ok(Vec::new()), |request| exchange.receive(number % 2, request)) {
            Ok(batches) => batches.into_iter().for_each(|batch| server.receive(batch)),
            Err((_, what, status)) => {
                return assert!(!what.contains(char::is_control) && (0..256).contains(&status));
            }
        }
    }
}
