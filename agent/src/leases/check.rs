//! Refuses a request that is malformed or past a limit.

use crate::base::failure::{Code, Result};
use crate::protocol::leases::{GangRequest, LeaseRequest, Shared};
use crate::protocol::limits::{MAX_RANKS, TEXT_LIMIT};

const MAX_TERMS: usize = 256;
/// The limit on the length of all terms together.
const MAX_TERM_BYTES: usize = 16 << 10;

pub fn check(request: &LeaseRequest) -> Result<()> {
    check_terms(&request.terms)?;
    check_ttl(request.ttl_seconds)?;
    check_rank_counts(request)?;

    if request.join.is_some() && !request.terms.is_empty() {
        return Err(Code::Usage.because("join takes the other lease's devices, and no request"));
    }
    if request.container && request.pid.is_none() {
        return Err(Code::Usage.because("container needs a pid"));
    }
    check_text_lengths(request)?;
    if request.memory_bytes.is_some() && matches!(request.shared, Some(Shared::Flag(false))) {
        return Err(Code::Usage.because("memory_bytes shares a device, so shared cannot be false"));
    }
    if request.count_fits && !request.dry_run {
        return Err(Code::Usage.because("count_fits needs dry_run"));
    }
    if request.container && request.runtime.is_some() {
        return Err(Code::Usage.because("give container or runtime, not both"));
    }
    if let Some(gang) = &request.gang {
        check_gang(gang)?;
    }
    check_plan(request)
}

fn check_plan(request: &LeaseRequest) -> Result<()> {
    let Some(ranks) = request.ranks else {
        if request.visible.is_some() {
            return Err(Code::Usage.because("visible needs ranks; a gang has its own"));
        }
        return Ok(());
    };

    if ranks.get() > MAX_RANKS {
        return Err(Code::Limit.because(format!("a plan may have {MAX_RANKS} ranks")));
    }
    if request.gang.is_some()
        || request.join.is_some()
        || request.container
        || request.runtime.is_some()
        || request.count_fits
    {
        return Err(Code::Usage.because(
            "ranks cannot be combined with gang, join, container, runtime or count_fits",
        ));
    }
    Ok(())
}

pub(super) fn check_ttl(seconds: Option<f64>) -> Result<()> {
    if seconds.is_some_and(|ttl| ttl <= 0.0) {
        return Err(Code::Usage.because("a TTL must be longer than 0"));
    }
    Ok(())
}

fn check_terms(texts: &[String]) -> Result<()> {
    let terms = texts
        .iter()
        .flat_map(|text| text.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|term| !term.is_empty());
    let bytes: usize = terms.clone().map(str::len).sum();

    if terms.count() > MAX_TERMS || bytes > MAX_TERM_BYTES {
        return Err(Code::Limit.because(format!(
            "a request may have {MAX_TERMS} terms, of {} KiB in all",
            MAX_TERM_BYTES >> 10
        )));
    }
    Ok(())
}

fn check_rank_counts(request: &LeaseRequest) -> Result<()> {
    let bind_size = request.bind.as_ref().and_then(|bind| bind.size);
    if bind_size.is_some_and(|size| size.get() > MAX_RANKS) {
        return Err(Code::Limit.because(format!("cores can be divided among {MAX_RANKS} ranks")));
    }
    if request
        .gang
        .as_ref()
        .is_some_and(|gang| gang.local_size.get() > MAX_RANKS)
    {
        return Err(Code::Limit.because(format!("a gang may have {MAX_RANKS} ranks")));
    }
    Ok(())
}

fn check_text_lengths(request: &LeaseRequest) -> Result<()> {
    if request.job.as_ref().is_some_and(|job| is_too_long(&job.0))
        || request.token.as_deref().is_some_and(is_too_long)
        || request
            .gang
            .as_ref()
            .is_some_and(|gang| is_too_long(&gang.key))
    {
        return Err(Code::Usage.because(format!(
            "job, token and a gang's key may have {TEXT_LIMIT} bytes"
        )));
    }
    if request.note.as_deref().is_some_and(is_too_long) {
        return Err(Code::Usage.because(format!("a note may have {TEXT_LIMIT} bytes")));
    }
    Ok(())
}

fn is_too_long(text: &str) -> bool {
    text.len() > TEXT_LIMIT
}

fn check_gang(gang: &GangRequest) -> Result<()> {
    let size = gang.local_size.get();
    if !gang.rank_cpus.is_empty() && gang.rank_cpus.len() != size as usize {
        return Err(Code::Usage.because("rank_cpus needs one entry for each local rank"));
    }
    if gang.local_rank >= size {
        return Err(Code::Usage.because(format!(
            "local rank {} is not below the local size, {size}",
            gang.local_rank
        )));
    }
    Ok(())
}
