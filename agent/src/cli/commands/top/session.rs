//! Takes over the terminal, follows keys, signals and readings, and gives the terminal back however
//! that ends.

use std::io::{self, Stdout};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use crossterm::event::{self, Event};
use crossterm::terminal::{Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute};
use ratatui::layout::Rect;
use ratatui::{Terminal, TerminalOptions, Viewport};
use ratatui_crossterm::CrosstermBackend;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::base::failure::{Code, Result};
use crate::cli::commands::top::screen;
use crate::cli::commands::top::view::{Next, View};
use crate::protocol::usage::Usage;

/// Of a larger terminal, only this much is used. Each cell takes memory, and a terminal may claim
/// any size.
const MAX_COLUMNS: u16 = 1024;
const MAX_ROWS: u16 = 512;
/// How long a signal that ends `top` waits for a terminal that takes no output.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// Rates need a second reading, so that one comes after at most this long.
const SECOND_READING_DELAY: Duration = Duration::from_millis(500);

/// The terminal is never dropped. If any crate turns on ratatui's `std` feature, dropping a
/// `Terminal` prints, and panics if the real terminal has gone.
type FullScreen = ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>;

enum Input {
    Terminal(io::Result<Event>),
    Signal(i32),
    Readings(Result<Usage>),
}

enum Ending {
    Quit,
    Signal(i32),
}

/// Shows the view on the full screen, with new readings from `read` after each interval, until a
/// key or a signal ends it.
pub(super) fn run(
    view: View,
    interval: Duration,
    read: impl FnMut() -> Result<Usage> + Send + 'static,
) -> Result<()> {
    restore_terminal_on_panic();
    let ending = start_inputs(interval, read).and_then(|inputs| event_loop(view, &inputs));
    restore_terminal();

    let result = match ending {
        Ok(Ending::Quit) => Ok(()),
        // The process dies of the signal, so that a shell learns from the exit status which it was.
        Ok(Ending::Signal(signal)) => emulate_default_handler(signal),
        Err(error) => Err(error),
    };
    result.map_err(|error| Code::Failed.because(format!("cannot use the terminal: {error}")))
}

fn event_loop(mut view: View, inputs: &Receiver<Input>) -> io::Result<Ending> {
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut terminal = take_terminal()?;
    loop {
        let area = usable_area()?;
        if area != terminal.get_frame().area() {
            terminal.resize(area)?;
        }
        terminal.draw(|frame| {
            screen::draw(frame, &mut view);
            if !has_colour {
                screen::remove_colour(frame);
            }
        })?;

        let next = match inputs.recv().map_err(io::Error::other)? {
            Input::Terminal(event) => match event?.as_key_press_event() {
                Some(key) => view.press(key),
                None => Next::Draw,
            },
            Input::Signal(SIGTSTP) => Next::Suspend,
            Input::Signal(signal) => return Ok(Ending::Signal(signal)),
            Input::Readings(answer) => {
                view.update(answer);
                Next::Draw
            }
        };

        match next {
            Next::Draw => {}
            Next::Quit => return Ok(Ending::Quit),
            Next::Suspend => {
                restore_terminal();
                emulate_default_handler(SIGTSTP)?;
                terminal = take_terminal()?;
            }
        }
    }
}

/// Starts a thread each for signals, the terminal's events and the readings. They all send to the
/// channel that is returned.
fn start_inputs(
    interval: Duration,
    mut read: impl FnMut() -> Result<Usage> + Send + 'static,
) -> io::Result<Receiver<Input>> {
    let (sender, inputs) = mpsc::channel();

    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP])?;
    let signal_sender = sender.clone();
    thread::Builder::new().spawn(move || forward_signals(signals, &signal_sender))?;

    spawn_source(sender.clone(), || Input::Terminal(event::read()))?;

    let mut pause = interval.min(SECOND_READING_DELAY);
    spawn_source(sender, move || {
        thread::sleep(pause);
        pause = interval;
        Input::Readings(read())
    })?;
    Ok(inputs)
}

/// Starts a thread that sends one input after another, until nobody receives them.
fn spawn_source(
    sender: Sender<Input>,
    mut next: impl FnMut() -> Input + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new().spawn(move || while sender.send(next()).is_ok() {})?;
    Ok(())
}

/// Passes signals on to the main thread. While the terminal's output is stopped, that thread is
/// stuck in a write, so this one ends the process after [`EXIT_TIMEOUT`].
fn forward_signals(mut signals: Signals, sender: &Sender<Input>) {
    for signal in signals.forever() {
        // This fails if the main thread is already leaving. It may be stuck in that too.
        let _ = sender.send(Input::Signal(signal));
        if signal == SIGTSTP {
            continue;
        }

        thread::sleep(EXIT_TIMEOUT);
        // Leaving raw mode writes nothing, and fails only if the terminal has gone.
        let _ = crossterm::terminal::disable_raw_mode();
        if emulate_default_handler(signal).is_err() {
            signal_hook::low_level::exit(128 + signal);
        }
    }
}

fn usable_area() -> io::Result<Rect> {
    let (columns, rows) = crossterm::terminal::size()?;
    Ok(Rect::new(
        0,
        0,
        columns.min(MAX_COLUMNS),
        rows.min(MAX_ROWS),
    ))
}

fn take_terminal() -> io::Result<FullScreen> {
    crossterm::terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All))?;

    let options = TerminalOptions {
        viewport: Viewport::Fixed(usable_area()?),
    };
    let terminal = Terminal::with_options(CrosstermBackend::new(io::stdout()), options)?;
    Ok(ManuallyDrop::new(terminal))
}

fn restore_terminal() {
    // Each step fails only if the terminal has gone.
    let _ = crossterm::terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
}

fn restore_terminal_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore_terminal();
        report_panic(panic);
    }));
}
