//! The table of results, in Markdown.

use std::fmt;
use std::time::Duration;

use crate::support::setting;

/// The resources that one program used for some points.
#[derive(Clone, Copy)]
pub struct Run {
    pub points: usize,
    pub time: Duration,
    pub cpu: Duration,
    pub peak_memory: u64,
}

impl Run {
    pub fn rate(&self) -> f64 {
        self.points as f64 / self.time.as_secs_f64() / 1e6
    }

    pub fn cpu_per_million(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.points as f64
    }

    pub fn mebibytes(&self) -> f64 {
        self.peak_memory as f64 / f64::from(1 << 20)
    }
}

/// For the ratio of our figure to the baseline's.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Clone)]
pub struct Row {
    pub case: String,
    unit: &'static str,
    ours: f64,
    baseline: f64,
    target: Target,
    cost: Option<Run>,
}

impl Row {
    pub fn new(case: &str, unit: &'static str, [ours, baseline]: [f64; 2], target: Target) -> Self {
        Self { case: case.into(), unit, ours, baseline, target, cost: None }
    }

    /// The baseline took this long for the same points.
    pub fn rate(case: &str, ours: Run, baseline: Duration, target: Target) -> Self {
        Self::new(case, "M points/s", [ours.rate(), Run { time: baseline, ..ours }.rate()], target).at(ours)
    }

    pub fn cpu(case: &str, runs: [Run; 2], target: Target) -> Self {
        Self::new(case, "CPU s per million", runs.map(|run| run.cpu_per_million()), target).at(runs[0])
    }

    pub fn memory(case: &str, runs: [Run; 2], target: Target) -> Self {
        Self::new(case, "MiB", runs.map(|run| run.mebibytes()), target)
    }

    pub fn at(self, cost: Run) -> Self {
        Self { cost: Some(cost), ..self }
    }

    fn ratio(&self) -> f64 {
        self.ours / self.baseline
    }

    /// How many times better than its target it is.
    pub fn margin(&self) -> Option<f64> {
        match self.target {
            Target::AtLeast(limit) => Some(self.ratio() / limit),
            Target::AtMost(limit) => Some(limit / self.ratio().max(0.0)),
            Target::None => None,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, unit, .. } = self;
        let [ours, baseline] = [self.ours, self.baseline].map(|figure| {
            let places = (2.0 - figure.abs().log10().floor()).clamp(0.0, 3.0) as usize;
            format!("{figure:.places$}")
        });
        let verdict = if self.margin() >= Some(1.0) { "met" } else { "**missed**" };
        let target = match self.target {
            Target::AtLeast(limit) => format!("≥ {limit}, {verdict}"),
            Target::AtMost(limit) => format!("≤ {limit}, {verdict}"),
            Target::None => String::new(),
        };
        let cost = self.cost.map(|run| format!("{:.2} | {:.0}", run.cpu_per_million(), run.mebibytes()));
        let (ratio, cost) = (self.ratio(), cost.unwrap_or("|".into()));
        write!(f, "| {case} | {unit} | {ours} | {baseline} | {ratio:.2} | {target} | {cost} |")
    }
}

/// At ten times the size, a point may cost this many times the CPU. Whatever is quadratic tends to 10.
const MAX_GROWTH: f64 = 1.5;

pub struct Report {
    pub rows: Vec<Row>,
    /// The lines of the table of growth.
    growth: Vec<String>,
}

impl Report {
    pub fn begin() -> Self {
        println!("| Case | Unit | afterwrite | Baseline | Ratio | Target | CPU s per million | Peak MiB |");
        println!("|---|---|---|---|---|---|---|---|");
        Self { rows: Vec::new(), growth: Vec::new() }
    }

    /// Measures `ROUNDS` times, and adds each row from the round in which its ratio was the median.
    pub fn rounds<Rows: IntoIterator<Item = Row>>(&mut self, mut measure: impl FnMut() -> Rows) {
        let rounds = Vec::from_iter((0..setting("ROUNDS", 3)).map(|_| Vec::from_iter(measure())));
        for place in 0..rounds[0].len() {
            let mut rows = Vec::from_iter(rounds.iter().map(|round| &round[place]));
            rows.sort_by(|one, other| one.ratio().total_cmp(&other.ratio()));
            self.add(rows[rows.len() / 2].clone());
        }
    }

    /// Measures a case at a small size, and then at ten times that along each of the `ways` in turn. `measure`
    /// gets the factor for each way.
    pub fn growth<const N: usize>(
        &mut self,
        case: &str,
        ways: [&str; N],
        mut measure: impl FnMut([usize; N]) -> Run,
    ) {
        self.growth_of(case, ways, |factors| measure(factors).cpu_per_million());
    }

    /// Does the same for another cost than the CPU for a point. `measure` gives the cost for a unit of the work.
    pub fn growth_of<const N: usize>(
        &mut self,
        case: &str,
        ways: [&str; N],
        mut measure: impl FnMut([usize; N]) -> f64,
    ) {
        let small = measure([1; N]);
        let ratios = ways.map(|way| {
            let ratio = measure(ways.map(|other| if other == way { 10 } else { 1 })) / small;
            if ratio <= MAX_GROWTH { format!("{way} {ratio:.1}") } else { format!("**{way} {ratio:.1}**") }
        });
        self.growth.push(format!("| {case} | {} |", ratios.join(", ")));
    }

    pub fn print_growth(&self) {
        println!(
            "\n| Case | CPU for a point at ten times the size, as a ratio |\n|---|---|\n{}",
            self.growth.join("\n")
        );
    }

    pub fn add(&mut self, row: Row) {
        println!("{row}");
        self.rows.push(row);
    }
}
