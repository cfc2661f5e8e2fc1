// Sorts a table by a heading, opens the section that a link leads to, and turns a table that does not fit into cards.
const number = (text) => parseFloat(text.replace("at most ", "").replaceAll(",", ""));
const byName = new Intl.Collator("en", { numeric: true }).compare;

function sort(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const compare = heading.classList.contains("number") ? (a, b) => number(a) - number(b) : byName;
  const missing = (row) => text(row) === "–";
  body.append(...[...body.rows].sort((a, b) => missing(a) - missing(b) || sign * compare(text(a), text(b)) || 0));
}

function fit() {
  for (const table of document.querySelectorAll("details[open] table")) {
    table.classList.remove("cards");
    if (table.offsetWidth <= table.parentNode.clientWidth) continue;
    table.classList.add("cards");
    for (const cell of table.querySelectorAll("td")) {
      cell.dataset.heading = table.rows[0].cells[cell.cellIndex].textContent;
    }
  }
}

const contents = document.querySelector("nav details");
const narrow = matchMedia("(max-width: 60rem)");
if (contents) contents.open = !narrow.matches;
for (const heading of document.querySelectorAll("th")) {
  heading.onclick = () => sort(heading);
  heading.onkeydown = (event) => event.key === "Enter" && sort(heading);
}
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = () => {
    document.getElementById(link.hash.slice(1)).closest("details").open = true;
    contents.open = !narrow.matches;
  };
}
addEventListener("toggle", fit, true);
addEventListener("resize", fit);
fit();
