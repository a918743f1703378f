// The data that ../../src/page write, and what the front end makes of it.

type Plot = import("uplot");

interface Model {
  tally: string;
  job: { command: string[]; seconds: number; exit_status: number | null; signal: string | null } | null;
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
  applicability: "safe" | "unsafe" | null;
  device: string | null;
  holder: string | null;
  locations: { file: string; line: number; source: string | null; label: string | null }[];
  details: string[];
  table: { header: string[]; rows: string[][] } | null;
  accepted: boolean;
  /** Present for a failed allocation. */
  figures: object | null;
  pids: number[];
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
  /** A moment, what failed, and in which pid. */
  failures: [number, string, number | null][];
  marks: [number, string][];
  tracks: Track[];
  needs: Need[];
}

/** One process's tensors on a device. The other fields are as in the report's JSON. */
interface Need {
  name: string;
  peak: number;
  needs_allocated_bytes: number | null;
  peak_parts: Part[];
  remedies: Remedy[];
  already_on: string[];
}

interface Part {
  module: string | null;
  operation: string | null;
  role: string;
  name: string | null;
  shape: string | null;
  count: number;
  bytes: number;
  location: Place | null;
  library_location: Place | null;
}

interface Remedy {
  name: string;
  peak_allocated_bytes: number | null;
  how: string;
  changes_results: boolean;
}

/** What the address holds, besides the controls. A zoom is from one time to another, in seconds. */
interface View {
  device: Device;
  moment?: number;
  zoom?: number[] | null;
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
