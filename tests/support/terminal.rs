//! A pseudo-terminal with a line running in it, and an emulator that shows what a person would see.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::shell::{Shell, kill_group_and_wait};
use crate::wait::wait_for;

pub struct Terminal {
    master: File,
    child: Child,
    parser: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn start(shell: &dyn Shell, line: &str, columns: u16, rows: u16) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        set_window_size(&master, columns, rows);

        let child = shell
            .command()
            .args([
                "TERM=xterm-256color",
                "setsid",
                "--ctty",
                "bash",
                "-c",
                line,
            ])
            .stdin(ioctl_tiocgptpeer(&master, flags).unwrap())
            .stdout(ioctl_tiocgptpeer(&master, flags).unwrap())
            .stderr(ioctl_tiocgptpeer(&master, flags).unwrap())
            .spawn()
            .unwrap();

        let parser = vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0);
        let parser = Arc::new(Mutex::new(parser));
        start_emulator(master.try_clone().unwrap(), Arc::clone(&parser));
        Self {
            master,
            child,
            parser,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn screen(&self) -> vt100::Screen {
        self.parser.lock().unwrap().screen().clone()
    }

    pub fn press(&self, keys: &str) -> &Self {
        (&self.master).write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.parser
            .lock()
            .unwrap()
            .screen_mut()
            .set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        set_window_size(&self.master, columns, rows);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until the screen shows all of `parts`, and returns its text.
    #[track_caller]
    pub fn wait_to_show(&self, parts: &[&str]) -> String {
        let mut text = String::new();
        wait_for("shown", || {
            text = self.screen().contents();
            if parts.iter().all(|part| text.contains(part)) {
                "shown".to_owned()
            } else {
                format!("{parts:?} in {text}")
            }
        });
        text
    }

    /// Waits until the line has ended, and the terminal is as a shell needs it.
    #[track_caller]
    pub fn wait_until_restored(&mut self) {
        wait_for(true, || self.child.try_wait().unwrap().is_some());
        wait_for((false, false), || {
            let screen = self.screen();
            (screen.alternate_screen(), screen.hide_cursor())
        });

        let modes = tcgetattr(&self.master).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ICANON | LocalModes::ECHO));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            kill_group_and_wait(&mut self.child);
        }
    }
}

fn set_window_size(master: &File, columns: u16, rows: u16) {
    let size = Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(master, size).unwrap();
}

/// Starts a thread that feeds the terminal's output to `parser` until the terminal closes.
fn start_emulator(mut output: File, parser: Arc<Mutex<vt100::Parser>>) {
    thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let Ok(length @ 1..) = output.read(&mut bytes) {
            parser.lock().unwrap().process(&bytes[..length]);
        }
    });
}
