//! Gets the parts of jobs' reports that this node has: from the agent, or else from its files.

use std::fs;
use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Result, cannot};
use crate::client::backend;
use crate::config::global::Global;
use crate::history::log;
use crate::history::parts::{PartSearch, Snapshot};
use crate::protocol::job_report::{JobPart, PartList, PartsQuery};
use crate::protocol::privacy::Viewer;

/// What a search could not give.
#[derive(Default)]
pub struct Gaps {
    pub warnings: Vec<String>,
    pub own_only: bool,
}

/// Visits the parts that match, and says what is left out. With a `state_dir`, no agent is asked.
pub fn each(
    global: &Global,
    state_dir: Option<&Path>,
    query: &PartsQuery,
    visit: &mut dyn FnMut(JobPart),
) -> Result<Gaps> {
    if let Some(state_dir) = state_dir {
        fs::read_dir(state_dir).map_err(cannot("read", state_dir))?;
        return each_in_folder(state_dir, query, visit);
    }

    let mut has_answered = false;
    let result = backend::need_agent(global, "this command").and_then(|agent| {
        each_page(query, visit, |query| {
            let page = agent.job_parts(query)?;
            has_answered = true;
            Ok(page)
        })
    });

    // Only root may read the files, and to others the agent's failure says more than that.
    if let Err(failure) = &result
        && failure.code == Code::Failed
        && !has_answered
        && let Some(state_dir) = agent_state_dir(global)
        && fs::read_dir(log::folder_in(&state_dir)).is_ok()
    {
        let mut gaps = each_in_folder(&state_dir, query, visit)?;
        gaps.warnings.insert(
            0,
            format!("{failure}; read {} instead", state_dir.display()),
        );
        return Ok(gaps);
    }
    result
}

/// The state folder of the agent that this command would ask, if that folder has a history.
pub fn agent_state_dir(global: &Global) -> Option<PathBuf> {
    let state_dir = global.agent_state_dir()?;
    if !log::folder_in(&state_dir).exists() {
        return None;
    }
    Some(state_dir)
}

fn each_in_folder(
    state_dir: &Path,
    query: &PartsQuery,
    visit: &mut dyn FnMut(JobPart),
) -> Result<Gaps> {
    let folder = log::folder_in(state_dir);
    let snapshot = Snapshot::of_folder(&folder)?;
    each_page(query, visit, |query| {
        PartSearch::new(query, Viewer::Everything)?.run(&folder, snapshot.clone(), &|| false)
    })
}

fn each_page(
    query: &PartsQuery,
    visit: &mut dyn FnMut(JobPart),
    mut fetch: impl FnMut(&PartsQuery) -> Result<PartList>,
) -> Result<Gaps> {
    let mut query = query.clone();
    let mut gaps = Gaps::default();
    loop {
        let page = fetch(&query)?;
        page.parts.into_iter().for_each(&mut *visit);
        gaps.warnings.extend(page.warnings);
        gaps.own_only |= page.own_only;

        query.page = page.next;
        if query.page.is_none() {
            return Ok(gaps);
        }
    }
}
