//! One device while it is tested.

use std::path::PathBuf;
use std::process::Command;

use devagent_catalog::{BuiltInTest, Device, TestError, TestLibrary, Tested};

use crate::config::site_tests::SiteTest;
use crate::protocol::leases::{Grant, LEASE_VARIABLE};
use crate::protocol::selftest::TestResult;
use crate::selftest::child::{Opening, Order};
use crate::selftest::plan::Plan;
use crate::selftest::site;
use crate::selftest::worker::Worker;

pub(super) struct Subject<'a> {
    pub device: &'a Device,
    pub site_tests: Vec<&'a SiteTest>,
    pub grant: Option<Grant>,
    /// Why no further test is run.
    pub end: Option<TestError>,
    /// Why no further built-in test is run.
    pub built_in_end: Option<TestError>,
    /// The library that is named in place of the usual one.
    pub library: Option<PathBuf>,
    /// One child serves for as long as it can, since opening a GPU is slow.
    pub worker: Option<Worker>,
    pub results: Vec<TestResult>,
}

impl<'a> Subject<'a> {
    pub fn new(device: &'a Device, plan: &Plan<'a>) -> Self {
        let tests = plan.config.tests.iter();
        let mut subject = Self {
            device,
            site_tests: tests
                .filter(|test| test.matches(device, plan.inventory))
                .collect(),
            grant: None,
            end: None,
            built_in_end: None,
            library: None,
            worker: None,
            results: Vec::new(),
        };

        if let Some(suite) = device.test_suite() {
            subject.library = plan.libraries.get(&suite.library).cloned();
            if plan.inventory.node.recorded && subject.library.is_none() {
                let reason = "this is a recording of a machine".to_owned();
                subject.built_in_end = Some(TestError::Skipped(reason));
            } else if suite.library == TestLibrary::Cuda && subject.library.is_none() {
                match plan.hosts_libcuda.clone() {
                    Ok(library) => subject.library = library,
                    Err(reason) => subject.built_in_end = Some(TestError::Skipped(reason)),
                }
            }
        }
        subject
    }

    pub fn built_in_tests(&self) -> &'static [BuiltInTest] {
        self.device.test_suite().map_or(&[], |suite| suite.tests)
    }

    pub fn can_run_built_in_tests(&self) -> bool {
        !self.built_in_tests().is_empty() && self.end.is_none() && self.built_in_end.is_none()
    }

    /// Gives a command the variables that `run` would.
    pub fn confine(&self, command: &mut Command) {
        let Some(grant) = &self.grant else { return };
        for name in &grant.unset {
            command.env_remove(name);
        }
        command.envs(&grant.env);
        if let Some(lease) = &grant.lease {
            command.env(LEASE_VARIABLE, lease);
        }
    }

    /// A device that has failed is spared the later tests.
    pub fn add_result(&mut self, test: impl ToString, tested: Tested) {
        let result = TestResult::new(&self.device.name, test, tested.clone());
        if let Err(TestError::Failed(_)) = tested {
            self.end = Some(TestError::Skipped("it has already failed".to_owned()));
            self.worker = None;
        }
        self.results.push(result);
    }

    pub fn run_built_in(&mut self, test: BuiltInTest, plan: &Plan<'_>, progress: &dyn Fn(f64)) {
        let tested = self.try_built_in(test, plan, progress);
        self.add_result(test, tested);
    }

    fn try_built_in(
        &mut self,
        test: BuiltInTest,
        plan: &Plan<'_>,
        progress: &dyn Fn(f64),
    ) -> Tested {
        if let Some(end) = self.end.as_ref().or(self.built_in_end.as_ref()) {
            return Err(end.clone());
        }

        let mut worker = match self.worker.take() {
            Some(worker) => worker,
            None => self.start_worker(plan)?,
        };
        let order = Order {
            test,
            level: plan.level,
            device: 0,
            peer: 0,
        };
        let tested = worker.run(&order, plan.cancel, progress);
        if !worker.is_lost {
            self.worker = Some(worker);
        }
        tested
    }

    fn start_worker(&mut self, plan: &Plan<'_>) -> Tested<Worker> {
        let mut command = Worker::command();
        self.confine(&mut command);
        let opening = Opening {
            devices: vec![self.device.clone()],
            library: self.library.clone(),
        };

        let started = Worker::start(command, &opening, plan.level, plan.cancel);
        if let Err(error) = &started {
            self.built_in_end = Some(error.clone());
        }
        started
    }

    pub fn run_site_test(&mut self, test: &SiteTest, plan: &Plan<'_>) {
        if let Some(end) = self.end.clone() {
            return self.add_result(&test.name, Err(end));
        }

        let mut command = Command::new(&test.run.program);
        command
            .args(&test.run.arguments)
            .env("DEVAGENT_TEST_DEVICE", &self.device.name)
            .env("DEVAGENT_TEST_LEVEL", plan.level.to_string());
        if let Some(address) = self.device.pci {
            command.env("DEVAGENT_TEST_PCI", address.to_string());
        }
        self.confine(&mut command);
        self.add_result(&test.name, site::run(test, command, plan.cancel));
    }
}
