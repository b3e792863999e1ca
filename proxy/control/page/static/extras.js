// `lifeline demo` serves its panel in this file's place.

export const extras = () => null;
