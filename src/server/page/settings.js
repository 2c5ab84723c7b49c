// The settings' form. They are remembered; the key only until the tab closes.

const settings = $("settings").elements;

const areaOf = (field) => (field.name === "key" ? "sessionStorage" : "localStorage");

function rangeFault({ type, value, min, max, step, validity }) {
  if (type !== "number" || (validity.valid && Math.abs(value) <= Number.MAX_SAFE_INTEGER)) return "";
  const range = max ? ` from ${min} to ${max}` : min && !validity.valid ? `, ${min} or more` : " of up to 15 digits";
  return `Enter a ${step === "any" ? "" : "whole "}number${range}.`;
}

function markField(field, fault) {
  field.ariaInvalid = Boolean(fault);
  setText($(`${field.name}-fault`), fault);
}

function openSetting(field) {
  showView("panel");
  $("options").open = true;
  field.focus();
  field.scrollIntoView({ block: "center" });
}

// A failure that a field of the form can mend.
function settingFailure(field, fault, message) {
  markField(field, fault);
  return new Failure(message, { field });
}

function samplingFields() {
  const fields = { reasoning_effort: settings.reasoning_effort.value || undefined };
  for (const field of settings) {
    const [fault, name] = [rangeFault(field), field.labels[0].firstChild.data.trim()];
    if (fault) throw Object.assign(settingFailure(field, fault, `${name} is out of range. ${fault}`), { isRefusal: true });
    if (field.value && field.type === "number") fields[field.name] = Number(field.value);
  }
  return fields;
}

function loadSettings() {
  for (const field of settings) {
    field.labels[0].after(element("div", { id: `${field.name}-fault`, className: "error" }));
    field.setAttribute("aria-describedby", `${field.name}-fault`);
    field.value = readStored(areaOf(field), field.name) ?? "";
    markField(field, rangeFault(field));
    field.oninput = () => {
      writeStored(areaOf(field), field.name, field.value);
      markField(field, rangeFault(field));
    };
  }
}

$("settings").onsubmit = (event) => event.preventDefault();

