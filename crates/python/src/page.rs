//! One result, for a terminal and for a notebook. All that is added here is text, never markup.

use serde_json::Value;
use vramscope_report::printable;

#[derive(Default)]
pub struct Page {
    lines: Vec<String>,
    html: String,
}

impl Page {
    pub fn sentence(&mut self, text: &str) {
        self.lines.push(printable(text).into());
        self.html += &format!("<p>{}</p>", escape(text));
    }

    /// Lines that are already laid out.
    pub fn verbatim(&mut self, text: &str) {
        self.lines.extend(text.lines().map(|line| printable(line).into()));
        self.html += &format!("<pre>{}</pre>", text.lines().map(escape).collect::<Vec<_>>().join("\n"));
    }

    /// The first column is a size. A terminal gets the last column's further lines below its first.
    pub fn table(&mut self, headings: [&str; 4], rows: &[([String; 3], Vec<String>)]) {
        if rows.is_empty() {
            return;
        }
        let width = |column: usize| rows.iter().map(|(cells, _)| cells[column].len()).max().unwrap_or(0);
        let [first, second, third] = [0, 1, 2].map(width);
        self.html += &format!("<table>{}", html_row("th", headings.map(escape)));
        for ([a, b, c], last) in rows {
            let lead = format!("  {a:>first$}  {b:second$}  {c:third$}  ");
            for (index, line) in last.iter().enumerate() {
                let lead = if index == 0 { lead.clone() } else { " ".repeat(lead.len() + 2) };
                self.lines.push(printable(&(lead + line)).into());
            }
            let last: Vec<String> = last.iter().map(|line| escape(line)).collect();
            self.html += &html_row("td", [escape(a), escape(b), escape(c), last.join("<br>")]);
        }
        self.html += "</table>";
    }

    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    /// The JSON of a result that has these fields.
    pub fn with(self, mut fields: Value) -> String {
        fields["_text"] = self.text().into();
        // These classes keep Jupyter from reading dollar signs as mathematics.
        fields["_html"] = format!("<div class=\"tex2jax_ignore mathjax_ignore\">{}</div>", self.html).into();
        fields.to_string()
    }
}

fn html_row(tag: &str, cells: [String; 4]) -> String {
    let cell = |(side, html)| format!("<{tag} style=\"text-align:{side};vertical-align:top\">{html}</{tag}>");
    format!(
        "<tr>{}</tr>",
        ["right", "left", "left", "left"].into_iter().zip(cells).map(cell).collect::<String>()
    )
}

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
