// The data that ../../src/model.rs and chart.rs write, and what the front end makes of it.

type Plot = import("uplot");

interface Model {
  tally: string;
  job: { command: string[]; seconds: number; exit_status: number | null } | null;
  nodes: { node: number; host: string }[];
  notices: string[];
  findings: Finding[];
  /** Such as "8 ranks, all alike". */
  ranks: string | null;
  owners: Owner[];
  devices: Device[];
  /** A frame is its caller and its place. */
  stacks: { places: Place[]; frames: [number | null, number][] };
}

interface Finding {
  kind: string;
  severity: "error" | "warning" | "note";
  summary: string;
  fix: string | null;
  device: string | null;
  holder: string | null;
  locations: { file: string; line: number; source: string | null; label: string | null }[];
  details: string[];
  table: { header: string[]; rows: string[][] } | null;
  accepted: boolean;
}

interface Owner {
  name: string;
  pid: number | null;
  node: number | null;
  rank: number | null;
  recorded: boolean;
  differs: boolean;
  findings: number[];
}

/** An owner, the most that it held, and its most in tensors. */
type Cell = [number, number, number | null];

interface Device {
  device: string;
  node: number | null;
  name: string | null;
  source: string | null;
  total: number | null;
  peak: number;
  cells: Cell[];
  /** A Chart, as gzipped JSON in base64. */
  chart: string;
}

interface Place {
  file: string;
  line: number;
  function: string | null;
  source: string | null;
  users: boolean;
}

interface Chart {
  seconds: number[];
  backwards: number[];
  summarised: number[];
  peak: number;
  failures: [number, string][];
  marks: [number, string][];
  tracks: Track[];
}

interface Track {
  owner: number;
  band: string;
  name: string | null;
  /** Its innermost frame, and the place that it is blamed on. */
  origin: [number | null, number | null];
  holder: string | null;
  /** In pairs: moments since the last change, and the change in bytes. */
  changes: number[];
}

/** Colour alone never tells two layers apart: those of like hue differ in pattern. */
interface Look {
  label: string;
  colour: string;
  pattern?: "rising" | "falling" | "dots";
}

interface Layer extends Look {
  bytes: Float64Array;
}

/** A track at one moment. */
interface Holding {
  track: Track;
  bytes: number;
  matches: boolean;
}
