// Searches, filters and sorts the cards. It moves, copies and hides elements, and never builds markup from text.
const PAGE_SIZE = 24;
const THRESHOLD_CARD_COUNT = 4; // on each side

const getElement = (id) => document.getElementById(id);
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const formatCount = (count) => count.toLocaleString("en");
const collator = new Intl.Collator("en", { numeric: true });

function readCard(element) {
  const searchedElements = [...element.querySelectorAll(".caption, .id, .references li")];
  return {
    element,
    text: normalizeText(searchedElements.map((searched) => searched.textContent).join("\n")),
    groups: element.dataset.groups.split(" "),
    values: {
      ...JSON.parse(element.dataset.scores),
      id: `${element.querySelector(".id").textContent} ${element.dataset.segment}`,
      caption: element.querySelector(".caption").textContent,
    },
  };
}

function compareValues(first, second, sign) {
  if (first === undefined || second === undefined) {
    return (first === undefined) - (second === undefined); // rows without the value go last
  }
  return sign * (typeof first === "string" ? collator.compare(first, second) : first - second);
}

function initializeGallery(cards) {
  const list = getElement("cards");
  const search = getElement("search");
  const group = getElement("group");
  const sort = getElement("sort");
  const moreButton = getElement("more");
  let maxVisible = PAGE_SIZE;

  function filterCards() {
    const words = normalizeText(search.value).split(/\s+/);
    let matchCount = 0;
    for (const card of cards) {
      const isInGroup = !group?.value || card.groups.includes(group.value);
      const isMatch = isInGroup && words.every((word) => card.text.includes(word));
      if (isMatch) matchCount += 1;
      card.element.hidden = !isMatch || matchCount > maxVisible;
    }
    getElement("count").textContent = `${formatCount(matchCount)} of ${formatCount(cards.length)}`;
    moreButton.hidden = matchCount <= maxVisible;
  }

  function sortCards() {
    const sign = sort.value[0] === "-" ? -1 : 1;
    const key = sort.value.slice(1);
    cards.sort((first, second) => compareValues(first.values[key], second.values[key], sign));
    list.append(...cards.map((card) => card.element));
    for (const chip of list.querySelectorAll(`[data-metric="${key}"]`)) chip.hidden = false;
  }

  for (const control of [search, group, sort]) {
    control?.addEventListener("input", () => {
      if (control === sort) sortCards();
      maxVisible = PAGE_SIZE;
      filterCards();
    });
  }
  moreButton.addEventListener("click", () => {
    maxVisible *= 3;
    filterCards();
  });
  sortCards();
  filterCards();
}

function initializeThreshold(slider, cards) {
  const keptCounts = JSON.parse(slider.dataset.keptCounts);
  const ascending = cards
    .filter((card) => card.values.confidence !== undefined && card.values.caption.trim())
    .toSorted((first, second) => first.values.confidence - second.values.confidence);

  function showCopies(id, shownCards) {
    const copies = shownCards.slice(0, THRESHOLD_CARD_COUNT).map((card) => card.element.cloneNode(true));
    for (const copy of copies) copy.hidden = false;
    getElement(id).replaceChildren(...copies);
  }

  function updateThreshold() {
    const threshold = slider.value / slider.max;
    getElement("condition").textContent = `--where "confidence >= ${threshold}"`;
    getElement("kept-count").textContent = formatCount(keptCounts[slider.value]);
    showCopies("above", ascending.filter((card) => card.values.confidence >= threshold));
    showCopies("below", ascending.filter((card) => card.values.confidence < threshold).toReversed());
  }

  slider.addEventListener("input", updateThreshold);
  updateThreshold();
}

const cards = [...document.querySelectorAll("#cards .card")].map(readCard);
if (cards.length) initializeGallery(cards);
if (getElement("threshold")) initializeThreshold(getElement("threshold"), cards);
