//! Draws how far each case is from its target.

use crate::report::Row;

const LINE: usize = 20;
const TARGET_X: f64 = 590.0;
const DOUBLING: f64 = 60.0;

pub fn svg(rows: &[Row]) -> String {
    let margins =
        Vec::from_iter(rows.iter().filter_map(|row| Some((row.case.replace('`', ""), row.margin()?))));
    let bottom = (margins.len() + 2) * LINE;
    let x = |margin: f64| TARGET_X + DOUBLING * margin.log2().clamp(-2.0, 3.0);
    let grid = [(0.25, "¼"), (0.5, "½"), (1.0, "target"), (2.0, "2×"), (4.0, "4×"), (8.0, "8× or more")].map(|(margin, label)| {
        let (x, colour) = (x(margin), if margin == 1.0 { "#222" } else { "#ddd" });
        format!(
            "<path d='M{x} 36V{bottom}' stroke='{colour}'/><text x='{x}' y='{}' text-anchor='middle'>{label}</text>\n",
            bottom + 16
        )
    });
    let bars = margins.iter().enumerate().map(|(number, (case, margin))| {
        let (y, colour) = ((number + 2) * LINE + 8, if *margin >= 1.0 { "#2a7f9e" } else { "#d1603d" });
        format!(
            "<text x='455' y='{}' text-anchor='end'>{case}</text><path d='M{TARGET_X} {y}H{:.0}' stroke='{colour}' stroke-width='13'/>\n",
            y + 4,
            x(*margin)
        )
    });
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='820' height='{}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='{TARGET_X}' y='22' text-anchor='middle' font-weight='bold'>Each case against its target: further right is better</text>\n\
         {}{}</svg>\n",
        bottom + 28,
        grid.concat(),
        String::from_iter(bars)
    )
}
