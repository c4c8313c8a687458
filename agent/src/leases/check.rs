//! Refuses a request that is malformed or past a limit.

use crate::base::failure::{Code, Result};
use crate::protocol::leases::{LeaseRequest, Shared};
use crate::protocol::limits::{MOST_RANKS, TEXT_LIMIT};

const MOST_TERMS: usize = 256;
/// Of all terms together.
const MOST_BYTES: usize = 16 << 10;

pub(super) fn check_ttl(seconds: Option<f64>) -> Result<()> {
    if seconds.is_some_and(|ttl| ttl <= 0.0) { Err(Code::Usage.because("a TTL must be longer than 0")) } else { Ok(()) }
}

pub(super) fn check(request: &LeaseRequest) -> Result<()> {
    let terms = request
        .terms
        .iter()
        .flat_map(|text| text.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|term| !term.is_empty());
    if terms.clone().count() > MOST_TERMS || terms.map(str::len).sum::<usize>() > MOST_BYTES {
        return Err(
            Code::Limit.because(format!("a request may have {MOST_TERMS} terms, of {} KiB in all", MOST_BYTES >> 10))
        );
    }
    check_ttl(request.ttl_seconds)?;
    let job = request.job.as_ref().map(|job| &job.0);
    let mut texts = [job, request.token.as_ref(), request.gang.as_ref().map(|gang| &gang.key)].into_iter().flatten();
    let bind_size = request.bind.as_ref().and_then(|bind| Some(bind.size?.get()));
    if bind_size.is_some_and(|size| size > MOST_RANKS) {
        return Err(Code::Limit.because(format!("cores can be divided among {MOST_RANKS} ranks")));
    }
    if request.gang.as_ref().is_some_and(|gang| gang.local_size.get() > MOST_RANKS) {
        return Err(Code::Limit.because(format!("a gang may have {MOST_RANKS} ranks")));
    }
    let problem = match &request.gang {
        _ if request.join.is_some() && !request.terms.is_empty() => {
            "join takes the other lease's devices, and no request".to_owned()
        }
        _ if request.container && request.pid.is_none() => "container needs a pid".to_owned(),
        _ if texts.any(|text| text.len() > TEXT_LIMIT) => {
            format!("job, token and a gang's key may have {TEXT_LIMIT} bytes")
        }
        _ if request.note.as_ref().is_some_and(|note| note.len() > TEXT_LIMIT) => {
            format!("a note may have {TEXT_LIMIT} bytes")
        }
        _ if request.memory_bytes.is_some() && matches!(request.shared, Some(Shared::Flag(false))) => {
            "memory_bytes shares a device, so shared cannot be false".to_owned()
        }
        _ if request.count_fits && !request.dry_run => "count_fits needs dry_run".to_owned(),
        _ if request.container && request.runtime.is_some() => "give container or runtime, not both".to_owned(),
        Some(gang) if ![0, gang.local_size.get() as usize].contains(&gang.rank_cpus.len()) => {
            "rank_cpus needs one entry for each local rank".to_owned()
        }
        Some(gang) if gang.local_rank >= gang.local_size.get() => {
            format!("local rank {} is not below the local size, {}", gang.local_rank, gang.local_size)
        }
        _ => return Ok(()),
    };
    Err(Code::Usage.because(problem))
}
